/* weights.bin, as read-only data. */
    .section .rodata
    .balign 64
    .globl nnarmor_weights
    .hidden nnarmor_weights
nnarmor_weights:
    .incbin "weights.bin"
    .section .note.GNU-stack, "", %progbits
