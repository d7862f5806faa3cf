"""A recommender: matrix factorization with sparse embeddings, so that a step costs the same for any number of users."""

import numpy as np

import fei
from fei import sym

ITEMS, TASTES, WIDTH = 500, 4, 8


def make_ratings(users: int) -> dict[str, np.ndarray]:
    """40 ratings for each user, on average. One is how well hidden tastes match the item, plus noise of 0.3."""
    rng, count = np.random.default_rng(0), 40 * users
    tastes, traits = rng.standard_normal((users, TASTES)), rng.standard_normal((ITEMS, TASTES)) / TASTES**0.5
    user, item = rng.integers(users, size=count), rng.integers(ITEMS, size=count)
    return {"user": user, "item": item, "rating": (tastes[user] * traits[item]).sum(1) + rng.normal(0, 0.3, count)}


def main(users: int = 50_000, epochs: int = 8) -> tuple[fei.History, np.ndarray]:
    user = sym.embedding(sym.variable("user"), users, WIDTH, sparse=True, name="users")
    items = sym.variable("items", shape=(ITEMS, WIDTH))
    rating = sym.sum(user * sym.embedding(sym.variable("item"), ITEMS, WIDTH, weight=items, sparse=True), axis=1)
    loss = sym.mean_squared_error(rating, sym.variable("rating"))
    module = fei.Module(
        rating,
        loss,
        data={"user": (None,), "item": (None,)},
        labels=["rating"],
        initializers={"*": fei.init.Normal(0.1)},
    )

    ratings, held_out = make_ratings(users), 2 * users
    history = module.fit_dataset(
        fei.data.ArrayDataset({name: x[held_out:] for name, x in ratings.items()}, batch_size=1024, shuffle=True),
        fei.data.ArrayDataset({name: x[:held_out] for name, x in ratings.items()}, batch_size=8192),
        optimizer=fei.optim.Adagrad(0.2),
        metrics=[fei.metrics.RMSE()],
        epochs=epochs,
    )

    # Only the loss must keep to lookups. To recommend, a module with the same weights scores every item.
    _, best = sym.top_k(user @ items.T, 5)
    return history, fei.Module(best, data={"user": (None,)}, share=module).predict(np.arange(3))


if __name__ == "__main__":
    print(f"The best items for the first three users:\n{main()[1]}")
