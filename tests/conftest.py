import os

# Set before the packages are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# NumPy's idle threads spin in each new process, on cores that other tests need.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
