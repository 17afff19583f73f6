"""The guider's overhead per sampling step, relative to ComfyUI's CFG guider on the same model. See docs/speed.md."""

import time
from statistics import median
from typing import Any

import torch
from crimedit.samplers.guidance import Guidance
from measuring import add_comfyui_to_path
from recipes import make_scene

STEPS = 20
ROUNDS = 15


@torch.inference_mode()
def main() -> None:
    add_comfyui_to_path()
    import comfy.samplers
    from crimedit.backends.comfyui.guider import CrossTaskGuider
    from crimedit.backends.comfyui.loader import get_model_attachment
    from crimedit.nodes.loaders import CrimEditLoader
    from crimedit.nodes.sampling import CrimEditConditioning

    model, vae = CrimEditLoader.execute("bundled").args
    size = get_model_attachment(model).config.inference.size
    image, mask = make_scene(size)
    removal, insertion, latent = CrimEditConditioning.execute(model, vae, image[None], remove_mask=mask[None]).args
    remove_mask = mask[None, None]
    insert_mask = remove_mask.roll(size // 4, 3)
    guidances = {
        "CTG": Guidance(remove_mask, None, remove_scale=1.5),
        "S-CTG": Guidance(remove_mask, insert_mask, remove_scale=1.5, insert_scale=1.5),
        "S-CTG, larger change": Guidance(
            remove_mask, insert_mask, remove_scale=1.5, insert_scale=1.5, rule="larger change"
        ),
    }
    guiders: dict[str, Any] = {"CFG": comfy.samplers.CFGGuider(model)}
    guiders["CFG"].set_conds(removal, insertion)
    guiders["CFG"].set_cfg(2.5)
    guiders |= {name: CrossTaskGuider(model, removal, insertion, guidance) for name, guidance in guidances.items()}
    sampler = comfy.samplers.sampler_object("euler")
    sigmas = torch.linspace(14, 2, STEPS + 1)

    def time_step(guider: Any) -> float:
        start_time = time.perf_counter()
        guider.sample(torch.randn_like(latent["samples"]), latent["samples"], sampler, sigmas, disable_pbar=True)
        return (time.perf_counter() - start_time) / STEPS

    rounds = [{name: time_step(guider) for name, guider in guiders.items()} for _ in range(ROUNDS)]
    for name in guiders:
        ratio = median(times[name] / times["CFG"] for times in rounds)
        print(f"{name}: {1000 * median(times[name] for times in rounds):.2f} ms per step, {ratio - 1:+.1%}")


if __name__ == "__main__":
    main()
