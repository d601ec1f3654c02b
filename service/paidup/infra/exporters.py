"""Exports telemetry: to Prometheus when it scrapes, and by OTLP if that is configured."""

import os
import secrets
import socket
from importlib.metadata import version

import prometheus_client
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from paidup.infra.telemetry import Telemetry

# Short, so that a collector that is down cannot hold up a shutdown.
_EXPORT_SECONDS = 3


class Exporters:
    def __init__(self, otlp_url: str | None) -> None:
        # The random part tells apart containers that share a host name and are all process 1.
        replica_name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
        self.is_pushing = otlp_url is not None
        resource = Resource.create(
            {
                "service.name": "paidup",
                "service.version": version("paidup"),
                "service.instance.id": replica_name,
            }
        )
        self._registry = prometheus_client.CollectorRegistry()
        readers: list[MetricReader] = [
            PrometheusMetricReader(True, scope_info_enabled=False, registry=self._registry)
        ]
        self._tracers = None
        if otlp_url:
            metrics = OTLPMetricExporter(f"{otlp_url}/v1/metrics", timeout=_EXPORT_SECONDS)
            spans = OTLPSpanExporter(f"{otlp_url}/v1/traces", timeout=_EXPORT_SECONDS)
            readers.append(PeriodicExportingMetricReader(metrics))
            self._tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._tracers.add_span_processor(BatchSpanProcessor(spans))
        self._meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        self.telemetry = Telemetry(replica_name, self._meters, self._tracers)

    def for_prometheus(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def close(self) -> None:
        """Flush what is left. This blocks."""
        if self._tracers:
            self._tracers.shutdown()
        self._meters.shutdown()
