//! How far downloads have come.

use crate::runtime::Runtime;
use crate::runtime::containerd::Download;

impl Runtime {
    /// It covers every layer that the node is fetching. None with no download, or with another runtime than containerd.
    pub(crate) async fn download_progress(&self) -> Option<String> {
        let layers = self.service.list_downloads().await.ok()?;
        let mebibytes = |of: fn(&Download) -> i64| {
            layers.iter().map(|layer| of(layer) as f64).sum::<f64>() / f64::from(1 << 20)
        };
        let done = mebibytes(|layer| layer.done);
        let size = mebibytes(|layer| layer.size);
        (!layers.is_empty()).then(|| {
            format!("the node has {done:.1} of {size:.1} MiB of the layers that it is fetching")
        })
    }
}
