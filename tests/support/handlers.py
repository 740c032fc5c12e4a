"""Replacement of the client's request handlers."""

from dataclasses import replace

from glaucofed_client.federation.handlers import HANDLERS


def patch_handler(monkeypatch, request_type, function):
    """Make every site in this process handle `request_type` with `function(site, request)`."""
    monkeypatch.setitem(HANDLERS, request_type, replace(HANDLERS[request_type], function=function))
