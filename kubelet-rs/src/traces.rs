//! Exports the starts of pods as OpenTelemetry spans, if the `tracing` setting asks for that.

use std::fmt::Display;

use opentelemetry::context::{FutureExt, WithContext};
use opentelemetry::trace::{Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, global};
use opentelemetry_otlp::{ExporterBuildError, SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use tonic::transport::{Channel, Endpoint};

use crate::config::Config;
use crate::grpc::unix_channel;

const SERVICE_NAME: &str = "kubelet";
const DEFAULT_ENDPOINT: &str = "localhost:4317";
const MILLION: u32 = 1_000_000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("tracing.endpoint: {0:?} is neither HOST:PORT nor unix://PATH")]
    Endpoint(String),
    #[error("tracing.samplingRatePerMillion: {0} is more than a million")]
    SamplingRate(u32),
    #[error("tracing: {0}")]
    Exporter(#[from] ExporterBuildError),
}

enum Collector {
    Socket(String),
    Network(Box<Endpoint>),
}

impl Collector {
    /// Takes gRPC's own forms of a target, as upstream does. There is no TLS.
    fn of(config: &Config) -> Result<Self, Error> {
        if config.traces_per_million > MILLION {
            return Err(Error::SamplingRate(config.traces_per_million));
        }
        let target = config.tracing_endpoint.as_deref();
        let target = target.unwrap_or(DEFAULT_ENDPOINT);
        if let Some(path) = target.strip_prefix("unix://") {
            return Ok(Self::Socket(path.to_owned()));
        }
        let address = target.trim_start_matches("dns:").trim_start_matches('/');
        let endpoint = Endpoint::from_shared(format!("http://{address}")).ok();
        let endpoint = endpoint.filter(|_| !address.contains('/'));
        let endpoint = endpoint.ok_or_else(|| Error::Endpoint(target.to_owned()))?;
        Ok(Self::Network(endpoint.into()))
    }

    fn channel(self) -> Channel {
        match self {
            Self::Socket(path) => unix_channel(path),
            Self::Network(endpoint) => endpoint.connect_lazy(),
        }
    }
}

/// Fails if [`start`] would for the settings.
pub(crate) fn try_load(config: &Config) -> Result<(), Error> {
    Collector::of(config).map(drop)
}

/// Spans are sent in batches from a thread of the library's, and dropped while the collector is away.
pub(crate) fn start(config: &Config) -> Result<(), Error> {
    if config.traces_per_million == 0 {
        return Ok(());
    }
    let channel = Collector::of(config)?.channel();
    let exporter = SpanExporter::builder().with_tonic().with_channel(channel);
    let share = f64::from(config.traces_per_million) / f64::from(MILLION);
    let resource = Resource::builder_empty()
        .with_service_name(SERVICE_NAME)
        .with_attribute(KeyValue::new("host.name", config.node_name.clone()));
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter.build()?)
        .with_sampler(Sampler::ParentBased(
            Sampler::TraceIdRatioBased(share).into(),
        ))
        .with_resource(resource.build());
    global::set_tracer_provider(provider.build());
    Ok(())
}

/// A span, or none if its trace is not sampled or has ended. It ends when its last clone is dropped.
#[derive(Clone, Default)]
pub(crate) struct Span(Context);

impl Span {
    pub(crate) fn root(name: &'static str) -> Self {
        Self::start(name, &Context::new())
    }

    /// The span that the running future is [within](Self::within).
    pub(crate) fn current() -> Self {
        Self(Context::current())
    }

    pub(crate) fn child(&self, name: &'static str) -> Self {
        if self.0.span().is_recording() {
            Self::start(name, &self.0)
        } else {
            Self::default()
        }
    }

    fn start(name: &'static str, parent: &Context) -> Self {
        let span = global::tracer(SERVICE_NAME).start_with_context(name, parent);
        Self(parent.with_span(span))
    }

    pub(crate) fn with(self, key: &'static str, value: &str) -> Self {
        let span = self.0.span();
        if span.is_recording() {
            span.set_attribute(KeyValue::new(key, value.to_owned()));
        }
        self
    }

    pub(crate) fn fail(&self, error: impl Display) {
        self.0.span().set_status(Status::error(error.to_string()));
    }

    pub(crate) fn within<F: Future>(self, work: F) -> WithContext<F> {
        work.with_context(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_collector_and_the_rate_are_checked() {
        let load = |fields| try_load(&Config::for_test_in("1.34", &format!("tracing: {fields}")));
        for fields in [
            "{}",
            "{endpoint: '[::1]:4317'}",
            "{endpoint: 'dns:///otel:4317'}",
            "{endpoint: 'unix:///run/otel'}",
        ] {
            load(fields).unwrap();
        }
        for (fields, cause) in [
            ("{endpoint: 'https://otel:4317'}", "neither HOST:PORT"),
            ("{samplingRatePerMillion: 1000001}", "more than a million"),
        ] {
            assert!(load(fields).unwrap_err().to_string().contains(cause));
        }
    }
}
