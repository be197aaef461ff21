"""A loader's position: its epoch, and how many batches of it have been taken."""


class EpochSampler:
    """Lightning sees this as the loader's `sampler`, and tells it when an epoch starts."""

    def __init__(self) -> None:
        self.epoch = self.batch = 0
        self._is_start = True
        self._is_loaded = False
        self._resumed_at: tuple[int, int] | None = None
        self._trainer_epoch: int | None = None
        self._iteration = 0

    def load(self, epoch: int, batch: int) -> None:
        """Have the next iteration start here."""
        self._start_at(epoch, batch)
        self._is_loaded = True

    def begin(self) -> tuple[int, int, int]:
        """Start an iteration, and return its number, its epoch and its first batch."""
        if not self._is_start:  # the last one was left early
            self._start_at(self.epoch + 1, 0)
        self._is_start = self._is_loaded = False
        self._iteration += 1
        return self._iteration, self.epoch, self.batch

    def advance(self, iteration: int, batches: int) -> None:
        """Count a batch that was taken, unless a later iteration has begun."""
        if iteration == self._iteration:
            self.batch += 1
            if self.batch == batches:
                self._start_at(self.epoch + 1, 0)

    def set_epoch(self, epoch: int) -> None:
        """Follow the trainer, which loads no state from a checkpoint at the end of an epoch.

        A loaded state takes precedence: after a stop by `max_steps`, the trainer finishes the epoch
        under the next epoch's number. From then on, both epochs advance together.
        """
        resumed_at, self._resumed_at = self._resumed_at, None
        if self._is_loaded:
            self._is_loaded, self._resumed_at = False, (self.epoch, self.batch)
        elif epoch - 1 != self._trainer_epoch:
            self._start_at(epoch, 0)
        elif (resumed_at, self.batch) == ((self.epoch, 0), 1):
            # If max_steps fell on an epoch's end, the resumed trainer makes an epoch of one batch.
            self._start_at(self.epoch, 1)
        elif self.batch:
            self._start_at(self.epoch + 1, 0)
        self._trainer_epoch = epoch

    def _start_at(self, epoch: int, batch: int) -> None:
        self.epoch, self.batch, self._is_start = epoch, batch, True
        self._iteration += 1
