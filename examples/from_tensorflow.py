"""From a TensorFlow SavedModel and a checkpoint to ONNX, which every nnarmor command takes.

Run it in an environment of its own: pip install tensorflow-cpu tf2onnx
"""

import subprocess
import sys

import numpy as np
import tensorflow as tf

rng, v1 = np.random.default_rng(0), tf.compat.v1
x = rng.random((20, 8, 8, 1), np.float32)
with v1.Session(graph=tf.Graph()) as session:  # stands for your own trained model
    image = v1.placeholder(tf.float32, (None, 8, 8, 1), "image")
    kernel, dense = (v1.Variable(rng.normal(0, 0.3, s).astype(np.float32)) for s in ((3, 3, 1, 4), (144, 10)))
    features = tf.reshape(tf.nn.relu(tf.nn.conv2d(image, kernel, 1, "VALID")), (-1, 144))
    logits = tf.matmul(features, dense, name="logits")
    session.run(v1.global_variables_initializer())
    v1.train.Saver().save(session, "./model.ckpt")
    v1.saved_model.simple_save(session, "saved_model", {"image": image}, {"logits": logits})
    np.savez("tensorflow.npz", x=x, y=session.run(logits, {image: x}).argmax(1))

for arguments in (
    "--saved-model saved_model --output saved_model.onnx",
    "--checkpoint model.ckpt.meta --inputs image:0 --outputs logits:0 --output checkpoint.onnx",
):
    subprocess.run([sys.executable, "-m", "tf2onnx.convert", *arguments.split()], check=True)
