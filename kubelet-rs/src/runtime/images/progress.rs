//! Reports the progress of image pulls.

use crate::runtime::client::Runtime;

const BYTES_PER_MIB: f64 = 1024.0 * 1024.0;

impl Runtime {
    /// Sums all layers that the node is downloading, for any image. Returns `None` if there are none, or if the
    /// runtime is not containerd.
    pub(crate) async fn pull_progress(&self) -> Option<String> {
        let layers = self.service.list_content_statuses().await.ok()?;
        if layers.is_empty() {
            return None;
        }
        let done = layers.iter().map(|layer| layer.offset as f64).sum::<f64>() / BYTES_PER_MIB;
        let total = layers.iter().map(|layer| layer.total as f64).sum::<f64>() / BYTES_PER_MIB;
        Some(format!(
            "the node has {done:.1} of {total:.1} MiB of the layers that it is fetching"
        ))
    }
}
