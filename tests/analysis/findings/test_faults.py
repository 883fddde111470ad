"""What is remembered of a GPU's processes, in case an Xid comes."""

from gpumem_exporter.analysis.findings.faults import FaultHistory, Faults
from gpumem_exporter.commands.demo.simulation import Simulation


def test_a_stream_of_short_processes_is_forgotten_but_for_the_largest():
    snapshot = Simulation((), 1e9).snapshot_at(0)
    device = next(each for each in snapshot.devices if each.holdings)
    holding, faults = device.holdings[0], Faults(FaultHistory())
    process = snapshot.processes[holding.pid]
    for pid in range(1, 1000):
        size = 2**30 if pid == 7 else 2**20
        holdings = (holding._replace(pid=pid, used_bytes=size, peak_bytes=size),)
        processes = {pid: process._replace(owner=process.owner._replace(pid=pid))}
        devices = (device._replace(holdings=holdings),)
        faults.update(snapshot._replace(devices=devices, processes=processes), pid / 100)
    remembered = faults._tenants[device.card.gpu]
    assert len(remembered) < 50
    assert remembered.keys() >= {7, 999}
