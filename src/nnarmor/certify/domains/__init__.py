"""Sets of tensors, one set an image. A domain knows linear maps and curves, and no operator."""

from nnarmor.base.errors import choice
from nnarmor.certify.domains.box import Box
from nnarmor.certify.domains.domain import Domain
from nnarmor.certify.domains.linear import Linear
from nnarmor.certify.domains.zonotope import HybridZonotope, Zonotope

DOMAINS: dict[str, type[Domain]] = {
    "box": Box,
    "hybrid": HybridZonotope,
    "zonotope": Zonotope,
    "linear": Linear,
}
_SPELLINGS = {"hybridzonotope": "hybrid", "crown": "linear", "ibp": "box"}


def find_domain(domain: str | type[Domain]) -> type[Domain]:
    if isinstance(domain, type) and issubclass(domain, Domain):
        return domain
    name = str(domain).lower().replace("-", "").replace("_", "")
    choice("--domain", name := _SPELLINGS.get(name, name), DOMAINS)
    return DOMAINS[name]
