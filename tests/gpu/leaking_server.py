"""The server of test_inspect.py. /leak keeps an answer, so 350 of them would fill the GPU."""

from http.server import BaseHTTPRequestHandler, HTTPServer

import torch


class Service:
    def __init__(self):
        self.model = torch.nn.Linear(4096, 4096).cuda()
        self.rows = (torch.cuda.mem_get_info()[0] - 20 * 2**30) // 350 // (4096 * 4)
        self.answers = []

    @torch.inference_mode()
    def answer(self, keep):
        result = self.model(torch.ones(1, 4096, device="cuda")).repeat(self.rows, 1)  # allocates
        if keep:
            self.answers.append(result)
        return result[0, 0].item()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = str(service.answer(self.path == "/leak")).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


service = Service()
service.answer(keep=False)
server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
