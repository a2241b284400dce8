"""Print the images a second at which Keras's `fit` trains the classic NIN. Needs Keras and TensorFlow, but not nin."""

import time

import keras
import numpy as np

BLOCKS = ((5, 192, 160, 96), (5, 192, 192, 192), (3, 192, 192, 10))

model = keras.Sequential([keras.Input((32, 32, 3))])
for block in BLOCKS:
    for window, width in zip((block[0], 1, 1), block[1:], strict=True):
        model.add(
            keras.layers.Conv2D(
                width, window, padding="same", activation="relu", kernel_regularizer=keras.regularizers.L2(1e-4)
            )
        )
    if block is not BLOCKS[-1]:
        model.add(keras.layers.MaxPooling2D(3, 2, "same"))
        model.add(keras.layers.Dropout(0.5))
model.add(keras.layers.GlobalAveragePooling2D())
model.add(keras.layers.Softmax())
model.compile(keras.optimizers.SGD(0.01, 0.9, nesterov=True), "sparse_categorical_crossentropy")

rng = np.random.default_rng(0)
x, y = rng.standard_normal((1920, 32, 32, 3), np.float32), rng.integers(10, size=1920)
model.fit(x[:256], y[:256], 128, verbose=0)
start = time.perf_counter()
model.fit(x, y, 128, verbose=0)
print(len(x) / (time.perf_counter() - start))
