"""Two losses with links of their own, each as a contributor would add it: this file is all."""

from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.losses import LossRules, safe_log
from gpuensemble.backends.rules.ops import maximum, where
from gpuensemble.objectives import BaseLoss


def softplus(raw):
    return maximum(raw, 0.0) + log(1.0 + exp(-abs(raw)))


def rate_gradient(mean, target, parameter):
    return (1.0 - target / mean) * (1.0 - exp(-mean))


def rate_hessian(mean, target, parameter):
    ratio = (1.0 - exp(-mean)) / mean
    return target * ratio * ratio + rate_gradient(mean, target, parameter) * exp(-mean)


def rate_loss(mean, target, parameter, factor):
    return (target * safe_log(target / mean) - target + mean) * factor


class SoftplusPoisson(BaseLoss):
    name = "softplus_poisson"
    rules = LossRules(softplus, rate_gradient, rate_hessian, rate_loss)


def inverse_cloglog(raw):
    return 1.0 - exp(-exp(raw))


def event_gradient(p, target, parameter):
    return -safe_log(1.0 - p) * (1.0 - target / p)


def event_hessian(p, target, parameter):
    return event_gradient(p, target, parameter) * (1.0 + target * safe_log(1.0 - p) / p)


def event_loss(p, target, parameter, factor):
    return -safe_log(where(target > 0.5, p, 1.0 - p)) * factor


class Cloglog(BaseLoss):
    name, task, max_step = "cloglog", "binary", 1.0
    rules = LossRules(inverse_cloglog, event_gradient, event_hessian, event_loss)
