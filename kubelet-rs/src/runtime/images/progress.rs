//! How far downloads have come. CRI cannot say, so this asks containerd's own content service.

use std::time::Duration;

use prost::Message;

use crate::grpc;
use crate::runtime::Runtime;
use crate::runtime::client::to_containerd;

#[derive(Clone, Message)]
struct Downloads {
    #[prost(message, repeated, tag = "1")]
    layers: Vec<Download>,
}

#[derive(Clone, Message)]
struct Download {
    #[prost(int64, tag = "4")]
    done: i64,
    #[prost(int64, tag = "5")]
    size: i64,
}

impl Runtime {
    /// It covers every layer that the node is fetching. None with no download, or with another runtime.
    pub(crate) async fn download_progress(&self) -> Option<String> {
        let method = "/containerd.services.content.v1.Content/ListStatuses".to_owned();
        let Downloads { layers } = grpc::call(
            self.image_channel(),
            method,
            to_containerd(()),
            Duration::from_secs(2),
        )
        .await
        .ok()?;
        let mebibytes = |of: fn(&Download) -> i64| {
            layers.iter().map(|layer| of(layer) as f64).sum::<f64>() / f64::from(1 << 20)
        };
        let (done, size) = (mebibytes(|layer| layer.done), mebibytes(|layer| layer.size));
        (!layers.is_empty()).then(|| {
            format!("the node has {done:.1} of {size:.1} MiB of the layers that it is fetching")
        })
    }
}
