//! Asks a CSI driver for the usage of a published volume.

use std::path::Path;

use super::driver::Drivers;
use super::paths;
use super::protocol::{NodeCapability, NodeGetVolumeStatsRequest, NodeGetVolumeStatsResponse};
use super::staged::read_volume_data;
use crate::ids::PodUid;
use crate::volumes::error::Error;
use crate::volumes::on_disk::VolumeOnDisk;

/// `None` if the driver is unknown, or does not report stats.
pub(crate) async fn volume_stats(
    root_dir: &Path,
    drivers: &Drivers,
    uid: &PodUid,
    volume: &VolumeOnDisk,
) -> Result<Option<NodeGetVolumeStatsResponse>, Error> {
    let Some(data) = read_volume_data(root_dir, volume).await else {
        return Ok(None);
    };
    let driver = drivers.get(&data.driver_name).await?;
    if !driver
        .capabilities()
        .await?
        .has(NodeCapability::GetVolumeStats)
    {
        return Ok(None);
    }
    let request = NodeGetVolumeStatsRequest {
        volume_id: data.volume_handle,
        volume_path: paths::to_proto_string(&paths::target(root_dir, uid, volume)),
    };
    driver.volume_stats(request).await.map(Some)
}
