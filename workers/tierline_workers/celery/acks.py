"""Keeps a worker listening after an acknowledgement that did not reach Redis.

kombu frees a prefetch slot only once Redis has taken the acknowledgement. With every slot lost so,
a worker asks for nothing more, never finds its connection dead, and looks alive for ever.
"""

from kombu.transport import redis, virtual


class _QoS(redis.QoS):
    def ack(self, delivery_tag: str) -> None:
        try:
            super().ack(delivery_tag)
        except Exception:
            # Redis offers the message again, and every message may safely come twice.
            virtual.QoS.ack(self, delivery_tag)
            raise


def outlast_lost_acks() -> None:
    redis.Channel.QoS = _QoS
