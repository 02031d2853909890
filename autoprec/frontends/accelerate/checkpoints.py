"""accelerate's saved states: listed when saved, and loaded only when whole."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from autoprec.persistence.checkpoints import Checkpoints, listing_files, mark_as_unfinished

_PREFIX = "checkpoint_"


class SavedStates:
    """What `save_state` and `load_state` of one accelerator do beyond accelerate's own."""

    def __init__(self, accelerator: Any, warn: Callable[[str], None]) -> None:
        self.accelerator, self.warn = accelerator, warn
        self._passed_over: list[Path] = []

    def choose(self, named: str | None) -> str | None:
        """The folder to load. A path that is no folder is left for accelerate to refuse."""
        project = self.accelerator.project_configuration
        gather = gather_object if project.save_on_each_node else list
        checkpoints = Checkpoints(_PREFIX, self._expected, self.warn, self.accelerator.is_fsdp2, gather)
        if named is None and project.automatic_checkpoint_naming:
            run = Path(project.project_dir, "checkpoints")
            chosen = checkpoints.last_whole(run)
            self._passed_over = list(itertools.takewhile(chosen.__ne__, checkpoints.newest_first(run)))
            return str(chosen)
        if named is not None and (folder := Path(named).expanduser()).is_dir():
            checkpoints.check_named(folder)
        return named

    @contextlib.contextmanager
    def saving(self, named: str | None) -> Iterator[None]:
        """Around `save_state`. It waits for no other process, since some scripts save on the main one alone."""
        accelerator, project = self.accelerator, self.accelerator.project_configuration
        automatic = project.automatic_checkpoint_naming
        writes = accelerator.is_local_main_process if project.save_on_each_node else accelerator.is_main_process
        if automatic and self._passed_over:
            if writes:
                self._set_aside()
            self._passed_over = []
            # Here every process saves, and each looks whether the new folder exists.
            accelerator.wait_for_everyone()
        if automatic:
            named = f"{project.project_dir}/checkpoints/{_PREFIX}{project.iteration}"
        # accelerate refuses an automatic name that is taken, and that checkpoint must stay as it is.
        if not writes or named is None or (automatic and Path(named).exists()):
            yield
            return
        all_save = (automatic or accelerator.is_fsdp2 or accelerator.has_engine) and not project.save_on_each_node
        with contextlib.ExitStack() as stack:
            if automatic:
                # The folder may be made only after accelerate has looked.
                hook = accelerator.register_save_state_pre_hook(lambda *args: mark_as_unfinished(Path(args[-1])))
                stack.callback(hook.remove)
            also = self._random_states() if all_save else []
            stack.enter_context(listing_files(Path(named), mark_unfinished=not automatic, also=also))
            yield

    def _set_aside(self) -> None:
        """accelerate would refuse to save under a damaged folder's name, and delete whole ones to keep it."""
        for folder in filter(Path.exists, self._passed_over):
            home = folder.parent.with_name("damaged_checkpoints")
            home.mkdir(exist_ok=True)
            names = (home / f"{folder.name}{'_again' * count}" for count in itertools.count())
            self.warn(f"moved the damaged {folder} to {folder.rename(next(n for n in names if not n.exists()))}.")

    def _expected(self, folder: Path) -> Iterator[str]:
        """The files that loading needs for what is prepared."""
        accelerator = self.accelerator
        yield from (f"custom_checkpoint_{index}.pkl" for index in range(len(accelerator._custom_objects)))
        yield from self._random_states()
        if accelerator.has_engine:
            # The names of DeepSpeed's other files depend on its settings. The list of files has them.
            yield "latest"
            return
        sharded = accelerator.is_fsdp2 and "SHARDED" in str(accelerator.state.fsdp_plugin.state_dict_type)
        # A script's own hook may load the models from files that only it knows.
        for index in range(0 if accelerator._load_model_state_pre_hook else len(accelerator._models)):
            if sharded:
                yield f"pytorch_model_fsdp_{index}/.metadata"
            elif accelerator.is_fsdp2:
                yield f"pytorch_model_fsdp{_ending(index)}.bin"
            elif not (folder / f"pytorch_model{_ending(index)}.bin").exists():
                yield f"model{_ending(index)}.safetensors"
        for index in range(len(accelerator._optimizers)):
            yield f"optimizer_{index}/.metadata" if sharded else f"optimizer{_ending(index)}.bin"
        yield from (f"scheduler{_ending(index)}.bin" for index in range(len(accelerator._schedulers)))

    def _random_states(self) -> list[str]:
        accelerator = self.accelerator
        own_only = accelerator.project_configuration.save_on_each_node
        ranks = [accelerator.process_index] if own_only else range(accelerator.num_processes)
        return [f"random_states_{rank}.pkl" for rank in ranks]


def _ending(index: int) -> str:
    return f"_{index}" if index else ""
