"""A server keeps each session's tensor, and goes on failing requests at its limit."""

import asyncio

import aiohttp
import torch
from aiohttp import web
from common import cap, mlp

cap(2)
net, sessions = mlp(), {}


@torch.no_grad()
def infer():
    return net(torch.randn(2048, 2048, device="cuda"))


async def chat(req):
    sessions[req.query["s"]] = h = await asyncio.to_thread(infer)
    return web.json_response(h.mean().item())


async def main():
    app = web.Application()
    app.router.add_get("/", chat)
    r = web.AppRunner(app)
    await r.setup()
    await web.TCPSite(r, "127.0.0.1", 18472).start()
    async with aiohttp.ClientSession() as c:
        for i in range(300):  # a load test
            await (await c.get(f"http://127.0.0.1:18472/?s={i}")).read()
            await asyncio.sleep(0.1)


asyncio.run(main())
