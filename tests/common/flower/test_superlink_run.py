"""The Control and Runtime APIs of a real SuperLink, called in process without a socket."""

import httpx
import pytest
from fastapi.testclient import TestClient

from glaucofed_common.flower.superlink import SuperLink
from glaucofed_common.flower.superlink_run import SuperLinkRun


def test_replaced_run_raises_http_error():
    """The Grid reconnects on httpx's errors only, but Flower's clients translate them to `FlowerError` by default."""
    with TestClient(SuperLink().app) as server:

        def forward_request(request):
            response = server.request(request.method, request.url.path, headers=request.headers, content=request.read())
            return httpx.Response(response.status_code, headers=dict(response.headers), content=response.content)

        def create_client():
            return httpx.Client(transport=httpx.MockTransport(forward_request))

        first_run, second_run = (SuperLinkRun("http://127.0.0.1:1", create_client) for _ in range(2))
        try:
            assert second_run.receiver.poll_replies(["unanswered"]) == {}
            with pytest.raises(httpx.HTTPStatusError):
                first_run.receiver.poll_replies(["unanswered"])
        finally:
            first_run.stop_run()
            second_run.stop_run()
