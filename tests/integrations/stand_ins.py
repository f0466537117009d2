"""Just enough of openpi's shape to run the drop-in where openpi is not installed."""

import sys
from types import SimpleNamespace


def training_config(transform, *, repack=None, **settings):
    """`repack` lists the keys that a repack keeps, under their own names."""
    groups = {
        "repack_transforms": SimpleNamespace(inputs=[] if repack is None else [Repack(repack)]),
        "data_transforms": SimpleNamespace(inputs=[transform]),
        "model_transforms": SimpleNamespace(inputs=[]),
    }
    defaults = {"rlds_data_dir": None, "repo_id": None, "prompt_from_task": False, "norm_stats": None}
    data_config = SimpleNamespace(use_quantile_norm=False, **groups | defaults | settings)
    factory, model = SimpleNamespace(create=lambda *_: data_config), SimpleNamespace(action_horizon=3)
    return SimpleNamespace(data=factory, assets_dirs=None, model=model, batch_size=4, seed=42, resume=False)


class Repack:
    def __init__(self, keys):
        self.structure = {key: key for key in keys}

    def __call__(self, sample):
        return {key: sample[key] for key in self.structure}


def install(monkeypatch):
    """An observation is then the whole batch, and normalising changes nothing."""

    def save_state(manager, state, data_loader, step):
        manager.save(step, {"assets": lambda folder: (folder / "norm_stats.json").write_text("{}"), "params": state})

    modules = {
        "transforms": SimpleNamespace(Normalize=lambda stats, use_quantiles: dict),
        "models.model": SimpleNamespace(Observation=SimpleNamespace(from_dict=dict)),
        "training.checkpoints": SimpleNamespace(save_state=save_state),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"openpi.{name}", module)
