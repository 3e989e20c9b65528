"""Draws the pictures of the manual.

python -m benchmarks.figures
"""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import glmm_jax as gj

ROOT = Path(__file__).parents[1]


def main() -> None:
    def fit(name: str, formula: str, family: str = "gaussian") -> gj.FormulaFit:
        return gj.glmm(formula, pd.read_csv(ROOT / "examples" / "data" / f"{name}.csv"), family)

    toenail = fit("toenail", "outcome ~ treatment * time + (1 | patientID)", "binomial")
    sleep = fit("sleepstudy", "Reaction ~ Days + (Days | Subject)")
    for name, axes in {
        "curves": toenail.plot_curve("time", by="treatment", effects="marginal"),
        "residuals": fit("salamanders", "count ~ mined + spp + (1 | site)", "poisson").plot_residuals(),
        "effects": sleep.plot_random_effects(),
        "profiles": sleep.plot_profile(["sd", "correlation"]),
        "integrand": toenail.plot_integrand(10),
    }.items():
        path = ROOT / "docs" / "images" / f"{name}.png"
        np.ravel(axes)[0].figure.savefig(path, dpi=100)
        Image.open(path).convert("RGB").quantize(128, dither=Image.Dither.NONE).save(path, optimize=True)


if __name__ == "__main__":
    main()
