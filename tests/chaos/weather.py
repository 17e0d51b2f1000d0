"""Spoil the requests of one run, as a bad network and a struggling server would.

A request's fate depends on the seed, its method and path, and how often it was sent before, so it
does not depend on the order in which concurrent requests arrive.
"""

import asyncio
import functools
import json
import random
from collections import Counter

from aiohttp import web

from tests.support.relay import hang_up, is_write

FAULTS = ("reset", "lost reply", "429", "500", "500 after the write", "stall", "expired watch")


class Weather:
    """`before_write(request, member)` runs first; once `cut` is set, nothing gets through.

    `around_write(request, member, forward)` stands in for `forward` of a write that is passed on.
    """

    def __init__(self, seed, rate, tally, before_write, around_write=None):
        self._seed, self._rate, self._tally = seed, rate, tally
        self._before_write, self._around_write = before_write, around_write
        self._watches = set()
        self._sent = Counter()
        self.cut = self.overtaken = False
        self.thawed = asyncio.Event()
        self.in_flight = set()

    async def intercept(self, member, request, forward):
        if is_write(request) and not self.cut:
            await self._before_write(request, member)
        if self.cut:
            return status(403, "Forbidden")
        if is_write(request) and self._around_write:
            forward = functools.partial(self._around_write, request, member, forward)
        # Namespaces are named at random, and so is the hash in the inventory's name.
        verb = "WATCH" if "watch" in request.query else request.method
        what = (member, verb, request.path.rpartition("/")[2].partition("shop-")[0])
        self._sent[what] += 1
        chance = random.Random(f"{self._seed}{what}{self._sent[what]}")
        fault = chance.choice(FAULTS) if chance.random() < self._rate else None
        if "watch" in request.query:
            # Watches are few, so chance alone could leave a short run with none that expires.
            expires = self._sent[what] == 1 or chance.random() < 0.3
            fault = "expired watch" if self._rate and expires else fault
        elif fault == "expired watch":
            fault = None
        self._tally[fault or "request passed"] += 1
        return await self._suffer(fault, chance, request, forward)

    async def _suffer(self, fault, chance, request, forward):
        match fault:
            case "reset":
                return hang_up(request)
            case "429":
                return status(429, "TooManyRequests")
            case "expired watch":
                gone = {"kind": "Status", "status": "Failure", "reason": "Expired", "code": 410}
                return web.Response(text=json.dumps({"type": "ERROR", "object": gone}) + "\n")
            case "stall":
                await asyncio.sleep(chance.uniform(0.1, 1.5))
            case "500":
                # As a webhook might, it quotes what it was sent.
                return status(500, "InternalError", await request.text())
        if "watch" in request.query:
            self._watches.add(transport := request.transport)
            try:
                return await forward()
            finally:
                self._watches.discard(transport)
        # A request that has left goes through, whatever becomes of its sender.
        sending = asyncio.ensure_future(forward())
        self.in_flight.add(sending)
        sending.add_done_callback(self.in_flight.discard)
        response = await asyncio.shield(sending)
        if fault == "lost reply":
            return hang_up(request)
        if fault == "500 after the write":
            return status(500, "InternalError", await request.text())
        return response

    def break_watches(self):
        for transport in filter(None, list(self._watches)):
            self._tally["broken watch"] += 1
            transport.abort()

    async def settled(self):
        await asyncio.gather(*self.in_flight, return_exceptions=True)


def status(code, reason, message=""):
    body = {"kind": "Status", "status": "Failure", "code": code, "reason": reason}
    return web.json_response(body | {"message": f"{reason}: {message}"}, status=code)
