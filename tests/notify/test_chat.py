"""What a chat service is sent through Apprise. A server on loopback stands for Mattermost."""

import pytest
from aiohttp import web
from msgspec.structs import replace

from flotil.notify.destination import send
from flotil.notify.errors import DeliveryError, RejectedError
from flotil.spec.notify_status import BundleNews
from tests.notify.sinks import Sink, running_sink
from tests.notify.test_destinations import MESSAGE, destination

pytestmark = pytest.mark.long


async def test_a_clusters_text_mentions_nobody_and_labels_no_link(sink):
    markup = ["@channel", "@everyone", "<!here>", "<at>ann</at>", "](http://a.test)", "<http"]
    cause = f"app@sha256:ab said {' '.join(markup)}"
    message = replace(MESSAGE, results=(BundleNews(bundle="shop", event="failure", cause=cause),))
    await send(destination(sink.host, url=f"mmost://{sink.host}/token"), message)
    [text] = (each.json["text"] for each in sink.taken)
    assert [each for each in markup if each in text] == []
    assert all(each in text for each in ("app@sha256:ab", "everyone", "flotil.example.test"))


async def test_a_message_that_some_recipients_took_is_not_sent_again(monkeypatch):
    async def refuse_gone(self, request):
        return web.Response(status=404 if (await request.json())["channel"] == "gone" else 200)

    monkeypatch.setattr(Sink, "handle", refuse_gone)
    async with running_sink() as chat:
        for channels, kind in (("ops,gone", RejectedError), ("gone", DeliveryError)):
            url = f"mmost://{chat.host}/token?channels={channels}"
            with pytest.raises(kind):
                await send(destination(chat.host, url=url), MESSAGE)
