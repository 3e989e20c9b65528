# Fits oral_pk.cpp to rows.csv in the working folder, from the start given as arguments.
# Prints the seconds to compile and tape, the seconds to fit with standard errors, and the log likelihood.
library(TMB)
start <- as.numeric(commandArgs(trailingOnly = TRUE))
rows <- read.csv("rows.csv")
setup <- system.time({
  compile("oral_pk.cpp", flags = "-O2", framework = "TMBad")
  dyn.load(dynlib("oral_pk"))
  parameters <- list(mu = start[1:3], log_sd = start[4:6], log_sigma = start[7], b = matrix(0, 3, max(rows$subject) + 1))
  model <- MakeADFun(as.list(rows), parameters, random = "b", DLL = "oral_pk", silent = TRUE)
})
fitting <- system.time({
  best <- nlminb(model$par, model$fn, model$gr)
  errors <- sqrt(diag(solve(optimHess(best$par, model$fn, model$gr))))
})
cat("\n", sprintf("%.6f", c(setup[["elapsed"]], fitting[["elapsed"]], -best$objective)), "\n")
