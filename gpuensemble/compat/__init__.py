"""What `gpuensemble.xgboost` and `gpuensemble.lightgbm` share."""
