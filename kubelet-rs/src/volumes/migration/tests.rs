//! The cases that the black-box test, which compares each kind with upstream's kubelet, does not reach.

use serde_json::{Value, from_value, json};

use super::*;
use crate::volumes::kind::VolumeKind;

/// The translated spec, or the error.
fn translated(labels: Value, spec: Value) -> Result<Value, String> {
    let volume = json!({"metadata": {"name": "pv", "labels": labels}, "spec": spec});
    let volume = translate_persistent(from_value(volume).unwrap());
    Ok(json!(volume.map_err(|error| error.to_string())?.spec))
}

fn handle(labels: Value, spec: Value) -> Option<Value> {
    Some(translated(labels, spec).ok()?["csi"]["volumeHandle"].clone())
}

fn affinity(requirements: &[(&str, &[&str])]) -> Value {
    let requirements = requirements
        .iter()
        .map(|(key, values)| json!({"key": key, "operator": "In", "values": values}));
    json!({"required": {"nodeSelectorTerms": [{"matchExpressions": Vec::from_iter(requirements)}]}})
}

#[test]
fn an_ebs_handle_is_the_bare_id() {
    let of = |id| handle(json!({}), json!({"awsElasticBlockStore": {"volumeID": id}}));
    for id in ["vol-1", "aws://us-east-1a/vol-1", "aws:///vol-1"] {
        assert_eq!(of(id).unwrap(), "vol-1");
    }
    for id in ["aws://vol-1", "aws://zone/disk-1", "aws://zone/vol-1/2"] {
        assert_eq!(of(id), None, "{id}");
    }
}

#[test]
fn a_gce_disk_in_several_zones_is_regional() {
    let of = |zones| {
        handle(
            json!({topology::ZONE_LABEL: zones}),
            json!({"gcePersistentDisk": {"pdName": "d"}}),
        )
    };
    assert_eq!(
        of("us-east1-b").unwrap(),
        "projects/UNSPECIFIED/zones/us-east1-b/disks/d"
    );
    assert_eq!(
        of("us-east1-b__us-east1-c").unwrap(),
        "projects/UNSPECIFIED/regions/us-east1/disks/d"
    );
    assert_eq!(of("us-east1-b__us-west1-b"), None);
    assert_eq!(of("a__b"), None);
}

#[test]
fn a_gce_disk_has_one_writer_or_none() {
    let of = |modes: &[&str]| gce_access_modes(&from_value::<Vec<_>>(json!(modes)).unwrap());
    assert_eq!(of(&["ReadOnlyMany", "ReadWriteMany"]), ["ReadWriteOnce"]);
    assert_eq!(of(&["ReadOnlyMany"]), ["ReadOnlyMany"]);
}

#[test]
fn an_unmanaged_azure_disk_is_refused() {
    let spec = json!({"azureDisk": {"diskName": "d", "diskURI": "https://a/d", "kind": "Shared"}});
    let error = translated(json!({}), spec).unwrap_err();
    assert!(error.starts_with("azureDisk.kind is Shared"), "{error}");
}

#[test]
fn zones_and_regions_get_the_drivers_keys() {
    let old_zone = "failure-domain.beta.kubernetes.io/zone";
    let old_region = "failure-domain.beta.kubernetes.io/region";
    let spec = json!({"cinder": {"volumeID": "v"}, "nodeAffinity": affinity(&[(old_zone, &["a"]), (old_region, &["r"])])});
    assert_eq!(
        translated(json!({old_zone: "ignored"}), spec).unwrap()["nodeAffinity"],
        affinity(&[
            ("topology.cinder.csi.openstack.org/zone", &["a"]),
            ("topology.kubernetes.io/region", &["r"])
        ])
    );

    let from_labels = |spec| {
        translated(json!({old_zone: "a", old_region: "r"}), spec).unwrap()["nodeAffinity"].clone()
    };
    assert_eq!(
        from_labels(json!({"awsElasticBlockStore": {"volumeID": "v"}})),
        affinity(&[("topology.ebs.csi.aws.com/zone", &["a"])])
    );
    assert_eq!(
        from_labels(json!({"vsphereVolume": {"volumePath": "v"}})),
        affinity(&[
            ("topology.csi.vmware.com/zone", &["a"]),
            ("topology.csi.vmware.com/region", &["r"])
        ])
    );
    assert_eq!(
        from_labels(json!({"portworxVolume": {"volumeID": "v"}})),
        Value::Null
    );
}

#[test]
fn an_inline_volumes_id_cannot_lead_out_of_the_pods_directory() {
    let is_accepted = |volume| {
        let volume = from_value(volume).unwrap();
        let Ok(VolumeKind::InTree(source)) = VolumeKind::of(&volume) else {
            panic!("not an in-tree volume")
        };
        translate_inline(source, "v", "default").is_ok()
    };
    assert!(is_accepted(json!({"cinder": {"volumeID": "a/b"}})));
    assert!(!is_accepted(json!({"cinder": {"volumeID": "a/../../b"}})));
    for uri in ["", ".", "..", "/"] {
        assert!(
            !is_accepted(json!({"azureDisk": {"diskURI": uri}})),
            "{uri}"
        );
    }
}
