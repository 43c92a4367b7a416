"""What the three trainers share: each call turns the arguments into flags and files, and runs the binary."""

from __future__ import annotations

import concurrent.futures
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

from . import _arguments, _callbacks, _datasets, _loaded_model, _refusals, _starting_model
from ._arguments import Flags
from ._binary import Command, command
from ._datasets import Formatter, is_path
from ._errors import UsageError, logger
from ._flags import CommonConfig
from ._process import run
from ._progress import Progress
from ._run import Run
from ._saved_model import SavedModel, check_holds_no_model
from ._staging import Staging, staging
from ._state import TrainerState, TrainOutput

NAME_EVAL_DATA = {"eval_dataset_name", "test_split_size"}


class Plan(dict[str, Any]):
    """The members are those of `shardtune plan --json`, and the text is that of `shardtune plan`."""

    text = ""

    def __repr__(self) -> str:
        return self.text


class Trainer:
    _method: ClassVar[str]
    _config_class: ClassVar[type[CommonConfig]]

    formatting_func: Formatter | None = None
    callback_timeout: float = 60
    """Once the job has ended, `train` gives up on a callback whose hook has run for this many seconds."""

    def __init__(
        self,
        model: Any,
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        callbacks: Sequence[Any] | None,
        quantization_config: Any,
        peft_config: Any,
    ) -> None:
        if not is_path(model):
            _loaded_model.check(model)
        if args is None:
            name = Path(_starting_model.name_of(model)).name
            args = self._config_class(f"{name}-{self._method.upper()}")
        self._model, self.args, self.processing_class = model, args, processing_class
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.quantization_config, self.peft_config = quantization_config, peft_config
        self.state = TrainerState()
        self.callbacks: list[Any] = []
        # The flags that named the model from which the last run began, and the newest weights of that run.
        self._start: Flags | None = None
        self._trained: SavedModel | None = None
        for callback in callbacks or []:
            self.add_callback(callback)
        self._config_flags()

    @property
    def model(self) -> Any:
        """The model as far as it has trained. After another is assigned, every call is about that one."""
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        if model is not self._model:
            self._model, self._start, self._trained = model, None, None

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainOutput:
        """Trains, and saves the model in `output_dir`. An interrupt saves a checkpoint before it is raised."""
        flags = self._config_flags()
        if resume_from_checkpoint is not None:
            flags["resume_from_checkpoint"] = _arguments.plain(resume_from_checkpoint, "resume_from_checkpoint")
        resume = flags.get("resume_from_checkpoint")
        checkpoint = Path(resume).expanduser().absolute() if isinstance(resume, str) else None
        job = Run(self._output_dir(), checkpoint if checkpoint and checkpoint.is_dir() else None)
        with staging(self._output_dir()) as files:
            start: Flags = {}
            try:
                flags |= self._data_flags(flags, files, self._default_eval_dataset(flags, in_training=True))
                start = self._starting_flags(flags, files, resumes=bool(resume), keeps=True)
                self._follow(job, flags | start)
            finally:
                if job.has_started or job.weights is not None:
                    self._remember(job, start)
                else:
                    files.discard_new_models()
        if self._trained is not None and job.weights is not None and not job.was_stopped_by_callback:
            # As under TRL, an interrupt leaves the model as far as it has trained.
            self._update_model()
        if job.was_interrupted:
            raise KeyboardInterrupt(str(job.error or "the run had finished"))
        if job.was_stopped_by_callback:
            self._finish_stopped_run(flags)
            self._update_model()
        elif job.error is not None:
            raise job.error
        return job.output()

    def _follow(self, job: Run, flags: Flags) -> None:
        callbacks, _ = _callbacks.split(self.callbacks)
        observers = [_callbacks.Observer(callback, self.args, self.processing_class) for callback in callbacks]
        try:
            job.follow(command([self._method], flags), observers, Progress(not flags.get("disable_tqdm")))
            for observer in observers:
                observer.finish(self.callback_timeout)
        finally:
            for observer in observers:
                observer.abandon()

    def _remember(self, job: Run, start: Flags) -> None:
        """However a job ends, it has moved the model of the run before it aside."""
        holds_result = self.model is self._trained
        self.state, self._start = job.state, start
        self._trained = None if job.weights is None else SavedModel(job.weights)
        if holds_result:
            self._model = self._trained = self._trained or SavedModel(Path(_starting_model.weights_in(start)))

    def _finish_stopped_run(self, flags: Flags) -> None:
        """Does what the end of a run would have done. The checkpoints stay, so the run can still be resumed."""
        if flags.get("load_best_model_at_end") and self.state.best_global_step is not None:
            self._trained = SavedModel(self._output_dir() / f"checkpoint-{self.state.best_global_step}")
        self.save_model()
        if flags.get("push_to_hub"):
            print(f"Uploaded to {self.push_to_hub()}")

    def _update_model(self) -> None:
        """Makes `self.model` the trained model."""
        assert self._trained is not None
        folder = self._trained.folder
        if not is_path(self.model):
            try:
                if _starting_model.is_adapter(folder) and not _loaded_model.is_peft_model(self.model):
                    raise ValueError("an adapter was trained, which PeftModel.from_pretrained adds to it")
                _loaded_model.load_trained(self.model, folder)
                return
            except Exception as error:
                # The run has succeeded, so no failure here may look as if it had not.
                logger.warning("warning: the model in memory is unchanged: %s. The result is in %s", error, folder)
        self._model = self._trained

    def evaluate(self, eval_dataset: Any = None, *, metric_key_prefix: str = "eval") -> dict[str, float]:
        """Scores the trained weights, or before `train` the starting ones. A dict of data sets is scored by name."""
        flags = self._config_flags()
        if eval_dataset is None:
            eval_dataset = self._default_eval_dataset(flags, in_training=False)
        elif isinstance(eval_dataset, str) and isinstance(self.eval_dataset, Mapping):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)
        if isinstance(eval_dataset, Mapping):
            scores = (self.evaluate(v, metric_key_prefix=f"{metric_key_prefix}_{k}") for k, v in eval_dataset.items())
            return {name: value for metrics in scores for name, value in metrics.items()}
        if eval_dataset is not None:
            _datasets.check(eval_dataset, "eval_dataset", self.formatting_func)
            flags = {name: value for name, value in flags.items() if name not in NAME_EVAL_DATA}
        elif not flags.keys() & NAME_EVAL_DATA and flags.get("eval_strategy", "no") == "no":
            raise UsageError("there is nothing to evaluate on; give eval_dataset, or set test_split_size")

        with staging(self._output_dir()) as files:
            flags |= self._data_flags(flags, files, eval_dataset, trains=False)
            if flags.get("eval_strategy", "no") == "no":
                flags["eval_strategy"] = "epoch"
            flags |= self._starting_flags(flags, files, resumes=True, keeps=False)
            scored = self._trained or _starting_model.weights_in(flags)
            # Its notes would list the config's flags of training as having no effect.
            printed = run(command(["eval", self._method, os.fspath(scored), "--json"], flags), hides=("note:",))
        # JSON has null for a number that is not finite.
        scores_by_name: dict[str, float | None] = json.loads(printed)["metrics"]
        metrics = {
            metric_key_prefix + name.removeprefix("eval"): math.nan if value is None else value
            for name, value in scores_by_name.items()
            if name.startswith("eval_")
        }
        metrics["epoch"] = self.state.epoch
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        return metrics

    def plan(self, *, show_rows: int | None = None, gpu: str | None = None, rank_memory: str | None = None) -> Plan:
        """Shows the steps, the memory and some rows of the job that `train` would run."""
        flags = self._config_flags()
        options = {"show_rows": show_rows, "gpu": gpu, "rank_memory": rank_memory}
        with staging(self._output_dir()) as files:
            flags |= self._data_flags(flags, files, self._default_eval_dataset(flags, in_training=True))
            flags |= self._starting_flags(flags, files, resumes=bool(flags.get("resume_from_checkpoint")), keeps=False)
            flags |= {name: value for name, value in options.items() if value is not None}
            plan = Plan(json.loads(run(command(["plan", self._method, "--json"], flags))))
            plan.text = run(command(["plan", self._method], flags), hides=("note:", "warning:"))
        return plan

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Copies the trained model or adapter. After a run that finished, `args.output_dir` has it already."""
        if self._trained is None and not is_path(self.model):
            target = Path(output_dir or self._output_dir()).expanduser()
            check_holds_no_model(target)
            self.model.save_pretrained(str(target))
            _starting_model.save_tokenizer(self.model, self.processing_class, target)
            return
        if self._trained is None:
            raise UsageError("there is no model to save, since this trainer has not trained; call train() first")
        dtype = self._config_flags().get("dtype", "float32")
        if self._trained.folder != self._output_dir() and dtype != "float32":
            logger.warning("warning: the run was stopped, so its weights are saved in float32 and not in %s", dtype)
        self._trained.save_pretrained(output_dir or self._output_dir())

    @overload
    def push_to_hub(
        self,
        commit_message: str | None = ...,
        blocking: Literal[True] = ...,
        token: str | None = ...,
        revision: str | None = ...,
        private: bool | None = ...,
        **card: Any,
    ) -> str: ...

    @overload
    def push_to_hub(
        self,
        commit_message: str | None = ...,
        *,
        blocking: Literal[False],
        token: str | None = ...,
        revision: str | None = ...,
        private: bool | None = ...,
        **card: Any,
    ) -> concurrent.futures.Future[str]: ...

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> str | concurrent.futures.Future[str]:
        """Uploads the trained model, and returns its address on the Hub."""
        self.save_model()
        if card:
            logger.warning("warning: the model card is already written, so this has no effect: %s", ", ".join(card))
        flags = self._config_flags()
        name = flags.get("hub_model_id") or self._output_dir().name
        if "push_to_hub_organization" in flags and "/" not in name:
            name = f"{flags['push_to_hub_organization']}/{name}"
        options = {
            "hub_model_id": name,
            "hub_revision": revision or flags.get("hub_revision"),
            "hub_private_repo": flags.get("hub_private_repo") if private is None else private,
            "commit_message": commit_message,
        }
        upload = command(["upload", str(self._output_dir())], {k: v for k, v in options.items() if v is not None})
        if token := token or flags.get("hub_token"):
            upload.variables["HF_TOKEN"] = token
        if blocking:
            return _upload(upload)
        executor = concurrent.futures.ThreadPoolExecutor()
        future = executor.submit(_upload, upload)
        executor.shutdown(wait=False)
        return future

    def add_callback(self, callback: Any) -> None:
        callback = callback() if isinstance(callback, type) else callback
        _callbacks.check(callback)
        self.callbacks.append(callback)

    def pop_callback(self, callback: Any) -> Any:
        """Removes and returns that callback, or the first of that class."""
        for index, added in enumerate(self.callbacks):
            if isinstance(added, callback) if isinstance(callback, type) else added is callback:
                return self.callbacks.pop(index)
        return None

    def remove_callback(self, callback: Any) -> None:
        self.pop_callback(callback)

    def log_metrics(self, split: str, metrics: Mapping[str, float]) -> None:
        print(f"{split} metrics", *(f"  {name} = {value}" for name, value in sorted(metrics.items())), sep="\n")

    def save_metrics(self, split: str, metrics: Mapping[str, float], combined: bool = True) -> None:
        """Writes `SPLIT_results.json`, and with `combined` adds to `all_results.json`."""
        folder = self._output_dir()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{split}_results.json").write_text(json.dumps(dict(metrics), indent=4, sort_keys=True))
        if combined:
            path = folder / "all_results.json"
            earlier = json.loads(path.read_bytes()) if path.exists() else {}
            path.write_text(json.dumps(earlier | dict(metrics), indent=4, sort_keys=True))

    def save_state(self) -> None:
        """Does nothing: the run has written `trainer_state.json` beside its export and into each checkpoint."""

    def is_world_process_zero(self) -> bool:
        return True

    def is_local_process_zero(self) -> bool:
        return True

    def _output_dir(self) -> Path:
        return Path(self.args.output_dir or os.fspath(CommonConfig.output_dir)).expanduser().absolute()

    def _config_flags(self) -> Flags:
        """Checks the trainer as it is now, and returns the flags that need no file."""
        _refusals.check(self)
        _arguments.check_config(self.args, self._config_class)
        flags = _arguments.config_flags(self.args, self._config_class)
        _arguments.add(flags, _arguments.lora_flags(self.peft_config), "peft_config")
        _arguments.add(flags, _arguments.quantization_flags(self.quantization_config), "quantization_config")
        _arguments.add(flags, _callbacks.split(self.callbacks)[1], "EarlyStoppingCallback")
        if self.peft_config is not None and _loaded_model.is_peft_model(self.model):
            raise UsageError("the model has an adapter already; leave out peft_config, or merge that adapter first")

        names_data = flags.keys() & {"dataset_name", "datasets"}
        if (self.train_dataset is None) != bool(names_data):
            raise UsageError("give the data either as train_dataset, or as dataset_name or datasets in the config")
        if self.eval_dataset is not None and flags.keys() & NAME_EVAL_DATA:
            raise UsageError("give only one of eval_dataset, and the config's eval_dataset_name or test_split_size")
        if self.formatting_func is not None and (names_data or flags.get("completion_only_loss")):
            raise UsageError("formatting_func makes plain text, so it needs train_dataset and no completion_only_loss")
        for name, data in (("train_dataset", self.train_dataset), ("eval_dataset", self.eval_dataset)):
            if data is not None:
                _datasets.check(data, name, self.formatting_func)
        return flags

    def _default_eval_dataset(self, flags: Flags, in_training: bool) -> Any:
        evaluates = flags.get("eval_strategy", "no") != "no" or flags.get("eval_on_start")
        if in_training and not evaluates:
            return None
        data = self.eval_dataset
        if data is None and isinstance(self.train_dataset, Mapping) and not flags.keys() & NAME_EVAL_DATA:
            data = self.train_dataset.get(flags.get("dataset_test_split", "test"))
        if in_training and isinstance(data, Mapping):
            if len(data) != 1:
                raise UsageError("training evaluates on one data set; join those of eval_dataset, or call evaluate()")
            ((name, data),) = data.items()
            # transformers puts the set's name into each metric's, and the binary does not.
            if metric := flags.get("metric_for_best_model"):
                flags["metric_for_best_model"] = metric.removeprefix("eval_").removeprefix(f"{name}_")
        return data

    def _data_flags(self, flags: Flags, files: Staging, eval_dataset: Any, trains: bool = True) -> Flags:
        def write(data: Any, split: str) -> str:
            if is_path(data):
                return os.fsdecode(data)
            field = flags.get("dataset_text_field", "text")
            return _datasets.write(data, files.path(split), f"{split}_dataset", self.formatting_func, field)

        train_dataset, written = self.train_dataset, {}
        if isinstance(train_dataset, Mapping):
            split = flags.get("dataset_train_split", "train")
            if split not in train_dataset:
                raise UsageError(f"train_dataset has no split {split!r}, only {', '.join(map(str, train_dataset))}")
            train_dataset = train_dataset[split]
            # The split is chosen here, and the file has only one.
            written["dataset_train_split"] = "train"
        if eval_dataset is not None:
            written["eval_dataset_name"] = write(eval_dataset, "eval")
            if not is_path(eval_dataset):
                written["dataset_test_split"] = "test"
            # That flag alone would evaluate after each epoch, and eval_dataset in TRL does not.
            written["eval_strategy"] = flags.get("eval_strategy", "no")
        if train_dataset is not None:
            # A job must name its training data, but an evaluation need not wait for all of that to be written.
            is_unread = not trains and eval_dataset is not None and not is_path(eval_dataset)
            written["dataset_name"] = written["eval_dataset_name"] if is_unread else write(train_dataset, "train")
        return written

    def _check_start(self) -> None:
        """Fails if a new run cannot start from the present model."""

    def _starting_flags(self, flags: Flags, files: Staging, resumes: bool, keeps: bool) -> Flags:
        """With `resumes` the job is the last run's, if there was one. Otherwise it starts from the present weights."""
        if self._start is not None and resumes:
            return self._start
        self._check_start()
        if not is_path(self.model):
            _loaded_model.check(self.model)
        elif self._start is not None and self._trained is not None and self.model is self._trained:
            # The new run moves the last one's model aside, so it starts from a copy.
            kind = "adapter" if _starting_model.is_adapter(self._trained.folder) else "model"
            copy = files.path(kind)
            self._trained.save_pretrained(copy)
            return self._start | {f"{kind}_name_or_path": str(files.keep(copy) if keeps else copy)}
        start = _starting_model.model_flags(self.model, self.processing_class, flags, files, keeps)
        if self._start is None:
            _arguments.add(dict(flags), start, "model")
        return start


def _upload(upload: Command) -> str:
    """The command's output ends with the address."""
    return run(upload).split()[-1]
