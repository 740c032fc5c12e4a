"""The interface through which long-running jobs report their progress."""

from collections.abc import Collection, Iterator


class Progress:
    """A progress reporter that discards everything. Override `note` and `update` to display progress."""

    def note(self, text: str) -> None:
        """Report a message that the user should read.

        Args:
            text: The message.
        """

    def stage(self, text: str) -> None:
        """Report the start of a new stage of the job. By default, this calls `note`.

        Args:
            text: A description of the stage.
        """
        self.note(text)

    def update(self, task: str, done: int, total: int) -> None:
        """Report how much of a task is complete.

        Args:
            task: A description that identifies the task.
            done: The number of completed units.
            total: The number of units in the task.
        """

    def track[Item](self, task: str, items: Collection[Item]) -> Iterator[Item]:
        """Yield `items`, and call `update` before each and after the last.

        Args:
            task: A description that identifies the task.
            items: The units of the task.
        """
        for completed_count, item in enumerate(items):
            self.update(task, completed_count, len(items))
            yield item
        if items:
            self.update(task, len(items), len(items))


SILENT = Progress()
