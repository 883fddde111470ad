"""A server keeps each session's tensor under a load test, and then the load stops."""

import asyncio

import aiohttp
import torch
from aiohttp import web
from common import cap, mlp

cap(3)
net, sessions = mlp(), {}


@torch.no_grad()
def infer():
    return net(torch.randn(512, 2048, device="cuda"))


async def chat(req):
    sessions[req.query["s"]] = h = await asyncio.to_thread(infer)
    return web.json_response(h.mean().item())


async def main():
    app = web.Application()
    app.router.add_get("/", chat)
    r = web.AppRunner(app)
    await r.setup()
    await web.TCPSite(r, "127.0.0.1", 18471).start()
    async with aiohttp.ClientSession() as c:
        for i in range(200):  # a load test
            await (await c.get(f"http://127.0.0.1:18471/?s={i}")).read()
            await asyncio.sleep(0.1)
    await asyncio.sleep(10)  # until someone stops the server


asyncio.run(main())
