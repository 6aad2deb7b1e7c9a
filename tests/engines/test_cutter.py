import socket

from tierline_workers.engines.cutter import Cutter


def test_only_the_call_that_is_past_its_deadline_is_cut():
    cutter = Cutter()
    (patient, to_patient), (hasty, _), (ended, to_ended) = (socket.socketpair() for _ in range(3))
    hasty.settimeout(30)
    with cutter.cutting(ended, 0.05):
        pass
    with cutter.cutting(patient, 600), cutter.cutting(hasty, 0.1):
        assert hasty.recv(1) == b""
        for near, far in ((patient, to_patient), (ended, to_ended)):
            far.send(b"x")
            assert near.recv(1) == b"x"
