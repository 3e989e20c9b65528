"""A whole analysis: are there fewer salamanders in streams below mountaintop mines?

Seven species or life stages were counted four times at each of 23 streams. The figure, which needs matplotlib, and
the saved fit go to a new temporary folder.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import glmm_jax as gj


def show(title, table):
    print(f"\n{title}\n{table.round(3).to_string()}")


folder = Path(tempfile.mkdtemp(prefix="salamanders-"))
frame = pd.read_csv(Path(__file__).parent / "data" / "salamanders.csv")
formula = "count ~ mined + spp + (1 | site)"

# The counts vary more than a Poisson model allows, and have more zeros. A negative binomial explains both.
poisson = gj.glmm(formula, frame, family="poisson")
fit = gj.glmm(formula, frame, family="negative_binomial")
checks = {"Poisson, dispersion": poisson.check_dispersion(200), "Poisson, zeros": poisson.check_zeros(200)}
checks = pd.DataFrame(checks | {"Negative binomial, zeros": fit.check_zeros(200)}).T
show("Checks by simulation", checks)
show("Comparison", gj.compare(poisson, fit, names=["Poisson", "negative binomial"]))

print(f"\n{fit.summary()}")
show("Tests of the terms", fit.anova())
show("Profile intervals", fit.confint("profile", parameters=["sd", "family"]))
show("The most influential sites", fit.influence(refit=3).nlargest(3, "cooks_distance")["cooks_distance"])

# The answer, on the scale of the counts and averaged over species and sites.
means = fit.marginal_means("mined", effects="marginal", average="response")
ratio = fit.pairwise("mined", scale="ratio")
show("Mean counts", means)
show("Their ratio", ratio)

figure, axes = plt.subplots(2, 2, figsize=(9, 8), layout="constrained")
fit.plot_residuals(ax=axes[0])
fit.plot_random_effects(ax=axes[1, 0])
fit.plot_curve("spp", by="mined", effects="marginal", ax=axes[1, 1])
figure.savefig(folder / "salamanders.png")
plt.close(figure)

# Later, from the saved fit: what might one survey of a new stream find?
fit.save(folder / "salamanders.fit")
streams = pd.DataFrame({"mined": ["no", "yes"], "spp": "DM"}, index=["unmined", "mined"])
surveys = gj.load(folder / "salamanders.fit").predict(streams, "marginal", interval="prediction")
show("One count of DM in a new stream", surveys)
print(f"\nThe figure and the fit are in {folder}")
