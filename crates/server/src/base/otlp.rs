//! Sending spans to a collector, by OTLP over HTTP.
//!
//! A request only puts its span in a bounded queue, or drops it if that is full. All else happens
//! on the exporter's own thread.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hyper_rustls::HttpsConnectorBuilder;
use opentelemetry::KeyValue;
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::{WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider, SpanData, SpanExporter,
};
use serde::Deserialize;
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::rustls::crypto::ring;

use super::log::{Level, Log};
use super::throttle::Throttle;

const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The `opentelemetry,` settings of `--trace-config`. The standard variables fill in the others.
#[derive(Debug, Deserialize)]
pub struct Collector {
    url: String,
    resource: Vec<(String, String)>,
    bsp_max_queue_size: Option<usize>,
    bsp_max_export_batch_size: Option<usize>,
    /// In milliseconds.
    bsp_schedule_delay: Option<u64>,
}

pub fn provider(collector: &Collector, log: Arc<Log>) -> Result<SdkTracerProvider, Box<dyn Error>> {
    let builder = opentelemetry_otlp::SpanExporter::builder().with_http();
    let builder = builder.with_endpoint(&collector.url);
    let otlp = if collector.url.starts_with("https:") {
        #[expect(deprecated, reason = "the post-quantum provider is a large C build")]
        let tls =
            HttpsConnectorBuilder::new().with_provider_and_native_roots(ring::default_provider())?;
        let tls = tls.https_only().enable_http1();
        builder.with_http_client(HyperClient::new(tls.build(), EXPORT_TIMEOUT, None))
    } else {
        builder.with_http_client(HyperClient::with_default_connector(EXPORT_TIMEOUT, None))
    };
    let (otlp, runtime) = (otlp.build()?, Builder::new_current_thread().enable_all().build()?);

    let mut batches = BatchConfigBuilder::default();
    if let Some(size) = collector.bsp_max_queue_size {
        batches = batches.with_max_queue_size(size);
    }
    if let Some(size) = collector.bsp_max_export_batch_size {
        batches = batches.with_max_export_batch_size(size);
    }
    if let Some(delay) = collector.bsp_schedule_delay {
        batches = batches.with_scheduled_delay(Duration::from_millis(delay));
    }
    let exporter = Exporter { otlp, runtime, log, failure_log: Throttle::default() };
    let processor = BatchSpanProcessor::builder(exporter).with_batch_config(batches.build());
    let resource = collector.resource.iter().cloned().map(|(key, value)| KeyValue::new(key, value));
    Ok(SdkTracerProvider::builder()
        .with_span_processor(processor.build())
        .with_resource(Resource::builder().with_attributes(resource).build())
        .build())
}

/// The library's exporter, with a runtime apart from the network's and a log for its failures.
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    runtime: Runtime,
    log: Arc<Log>,
    failure_log: Throttle,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.runtime.block_on(self.otlp.export(batch)).inspect_err(|error| {
            if self.failure_log.is_due() {
                self.log.write(Level::Warning, format_args!("traces were not exported: {error}"));
            }
        })
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

impl fmt::Debug for Exporter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.otlp.fmt(formatter)
    }
}
