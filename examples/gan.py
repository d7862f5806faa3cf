"""A Wasserstein GAN with a gradient penalty, which learns to draw points from a cloud in the plane.

Two modules share all their parameters, and each trains its own half. Run it again, and it takes up where it stopped.
"""

import numpy as np

import fei
from fei import sym

CENTRE, SPREAD = (2.0, -1.0), 0.5
BATCH, NOISE = 128, 4


@sym.shared
def critic(points):
    with sym.scope("critic"):
        hidden = sym.tanh(sym.fully_connected(points, 32))
        return sym.fully_connected(sym.tanh(sym.fully_connected(hidden, 32)), 1)


def build() -> dict[str, fei.Module]:
    real, noise = sym.variable("real"), sym.variable("noise")
    with sym.scope("generator"):
        fake = sym.fully_connected(sym.relu(sym.fully_connected(noise, 32)), 2)

    # The penalty keeps the critic's slope below 1 between real and fake points. Training it takes a second derivative.
    between = fake + sym.uniform((sym.size(real, 0), 1)) * (real - fake)
    slope = sym.norm(sym.grad(sym.sum(critic(between)), between), axis=1)
    penalty = sym.mean(sym.relu(slope - 1) ** 2)
    realism = sym.mean(critic(fake))

    data = {"noise": (None, NOISE)}
    critic_loss = realism - sym.mean(critic(real)) + 10 * penalty
    judge = fei.Module(slope, critic_loss, data=data | {"real": (None, 2)}, fixed=["generator"])
    return {"critic": judge, "generator": fei.Module(fake, -realism, data=data, fixed=["critic"], share=judge)}


def main(steps: int = 2000, folder: str = "runs/gan") -> np.ndarray:
    """Gives a thousand generated points."""
    with fei.Session(folder, build(), resume=True) as session:
        for step in range(session["generator"].num_updates + 1, steps + 1):
            random = np.random.default_rng(step)
            for _ in range(3):
                batch = {"noise": random.normal(size=(BATCH, NOISE)), "real": random.normal(CENTRE, SPREAD, (BATCH, 2))}
                scores = session["critic"].train_step(batch, fei.optim.Adam(5e-3, betas=(0.5, 0.9)))
            session["generator"].train_step({"noise": batch["noise"]}, fei.optim.Adam(1e-3, betas=(0.5, 0.9)))
            session.log("distance", -scores["loss"], step)
            if step % 500 == 0 or step == steps:
                session.save()
        return session["generator"].predict(np.random.default_rng(0).normal(size=(1000, NOISE)))


if __name__ == "__main__":
    points = main()
    print(f"centre {points.mean(axis=0).round(2)} for {CENTRE}, and spread {points.std(axis=0).round(2)} for {SPREAD}")
