"""Orders of samples whose interface may still change between releases.

Example:
    ```python
    config = gr.experimental.pooled(gr.configs.chunks("data/bridge", {"action": range(4)}))
    batch = gr.make_loader(config).batch(0)
    ```
"""

from grain_robot.configs._combine import contiguous, pooled

__all__ = ["contiguous", "pooled"]
