import numpy as np

FEATURES, CLASSES, BATCH = 784, 10, 10


def load_data(partition):
    rng = np.random.default_rng(partition)
    y = rng.integers(CLASSES, size=20 + 10 * (partition % 3))
    x = rng.normal(size=(len(y), FEATURES))
    x[np.arange(len(y)), y] += 5
    return x, y


def initial_model():
    return [np.zeros((FEATURES, CLASSES)), np.zeros(CLASSES)]


def probabilities(model, x):
    scores = x @ model[0] + model[1]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def train(model, x, y, lr):
    for first in range(0, len(y), BATCH):
        batch = slice(first, first + BATCH)
        errors = (probabilities(model, x[batch]) - np.eye(CLASSES)[y[batch]]) / BATCH
        model = [model[0] - lr * x[batch].T @ errors, model[1] - lr * errors.sum(axis=0)]
    return model


def loss(model, x, y):
    return float(-np.log(probabilities(model, x)[np.arange(len(y)), y]).mean())
