# Fits each draw in a folder that scripts/against_r.py has filled, and writes fits.json there.
suppressMessages({library(jsonlite); library(lme4); library(survival)})
folder <- commandArgs(TRUE)[1]

fit_one <- function(draw) {
  rows <- read.csv(file.path(folder, draw$file), na.strings = "")
  formula <- as.formula(draw$formula)
  if (draw$kind == "mixed") {
    search <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10, maxfun = 1e5))
    fit <- lmer(formula, rows, control = search)
    estimates <- fixef(fit, add.dropped = TRUE)
    count <- nobs(fit)
  } else if (draw$kind == "cox") {
    fit <- coxph(formula, rows, control = coxph.control(eps = 1e-11, iter.max = 100))
    estimates <- coef(fit)
    count <- fit$n
  } else {
    # A smaller epsilon would also blind glm to aliased columns, so it is restarted instead.
    fit <- glm(formula, draw$kind, rows)
    for (again in 1:3) {
      rows$eta <- fit$linear.predictors[rownames(rows)]
      fit <- glm(formula, draw$kind, rows, etastart = eta)
    }
    estimates <- coef(fit)
    count <- nobs(fit)
  }
  errors <- sqrt(diag(as.matrix(vcov(fit))))[names(estimates)]
  found <- list(
    terms = I(names(estimates)), estimates = I(unname(estimates)),
    errors = I(unname(ifelse(is.na(estimates), NA, errors))),
    log_likelihood = as.numeric(logLik(fit)), rows = count
  )
  if (draw$kind == "cox") found$concordance <- unname(fit$concordance["concordance"])
  found
}

noting_warnings <- function(draw) {
  said <- character()
  note <- function(w) { said <<- c(said, conditionMessage(w)); invokeRestart("muffleWarning") }
  found <- tryCatch(
    withCallingHandlers(suppressMessages(fit_one(draw)), warning = note),
    error = function(e) list(error = conditionMessage(e))
  )
  c(found, if (length(said)) list(warnings = I(unique(said))))
}

fits <- lapply(read_json(file.path(folder, "draws.json")), noting_warnings)
write_json(fits, file.path(folder, "fits.json"), auto_unbox = TRUE, digits = 11, na = "null")
