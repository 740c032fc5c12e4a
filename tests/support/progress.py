"""A progress reporter for assertions on messages."""

import glaucofed


class RecordingProgress(glaucofed.Progress):
    def __init__(self):
        self.lines = []

    def note(self, text):
        self.lines.append(text)
