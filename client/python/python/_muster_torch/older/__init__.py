"""What PyTorch before 2.16 needs beside the backend.

| Release | What it lacks | Made up for by |
|---|---|---|
| to 2.15 | A Python backend's work reaches the caller with `wait` and `get_future` alone. | `process_group` |
| 2.13 | C++ cannot call a Python backend. | `kernels` |
| 2.13 | The flight recorder takes calls from C++ alone. | `recorder` |
| 2.13 | Two functions refuse every CPU backend but Gloo. | `gloo_only` |
"""
