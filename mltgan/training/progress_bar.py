"""The progress bar of a training phase."""

from itertools import islice

from mltgan.common.logging import create_progress_bar

DISPLAYED_LOSS_COUNT = 2


class TrainingProgressBar:
    """A bar that ends at the step limit or at the step predicted for the time limit, whichever is earlier."""

    def __init__(self, description: str, initial_step: int) -> None:
        self._bar = create_progress_bar(description, initial=initial_step, unit="step", smoothing=0.05)

    def show_losses(self, mean_losses: dict[str, float]) -> None:
        """Display the first losses from the next refresh on."""
        displayed_losses = islice(mean_losses.items(), DISPLAYED_LOSS_COUNT)
        self._bar.set_postfix({name: f"{value:.2f}" for name, value in displayed_losses}, refresh=False)

    def advance_step(self, remaining_steps: float, remaining_seconds: float, default_step_seconds: float) -> None:
        """Count one step and update the total. `default_step_seconds` applies until the bar has measured a rate."""
        steps_per_second = self._bar.format_dict.get("rate") or 1 / default_step_seconds
        expected_steps = max(0, min(remaining_steps, remaining_seconds * steps_per_second))
        self._bar.total = self._bar.n + 1 + round(expected_steps)
        self._bar.update()

    def close(self) -> None:
        """Finish the bar's line."""
        self._bar.close()
