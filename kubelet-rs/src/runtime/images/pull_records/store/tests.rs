use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const ID: &str = "sha256:aa";
const NAME: &str = "docker.io/team/app:1";

fn open(root: &TempDir) -> Store {
    Store::open(root.path(), ApiVersion::V1Beta1).unwrap()
}

fn reference(name: &str) -> ImageReference {
    ImageReference::parse(name).unwrap()
}

fn image(id: &str) -> cri::Image {
    cri::Image {
        id: id.into(),
        repo_tags: vec![NAME.into()],
        ..Default::default()
    }
}

/// `None` for a preloaded image. The image is asked for under a name that no intent has.
fn names_with_access(store: &Store, id: &str) -> Option<usize> {
    let mapping = store.lookup(&image(id), &reference("alias"))?;
    Some(mapping.len())
}

#[test]
fn records_are_read_in_either_version_and_kept_in_that_of_the_release() {
    let root = TempDir::new().unwrap();
    let mut store = open(&root);
    store
        .record_access(ID, "app", CredentialSource::Node)
        .unwrap();
    let path = store.records_dir.join(file_name(ID));
    let content = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();
    let mut expected = json!({
        "kind": "ImagePulledRecord", "apiVersion": "kubelet.config.k8s.io/v1beta1", "imageRef": ID,
        "lastUpdatedTime": content()["lastUpdatedTime"], "credentialMapping": {"app": {"nodePodsAccessible": true}},
    });
    assert_eq!(content(), expected);
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(&path), mode(&store.records_dir)], [0o600, 0o700]);

    let store = Store::open(root.path(), ApiVersion::V1Alpha1).unwrap();
    expected["apiVersion"] = "kubelet.config.k8s.io/v1alpha1".into();
    assert_eq!(content(), expected);
    assert_eq!(names_with_access(&store, ID), Some(1));
}

#[test]
fn a_damaged_record_lets_nobody_in_until_the_next_pull() {
    let root = TempDir::new().unwrap();
    let mut store = open(&root);
    let path = store.records_dir.join(file_name(ID));
    for (part, replacement) in [
        ("}}}", ""),
        ("v1beta1", "v9"),
        (ID, "sha256:bb"),
        ("true", r#"true, "until": 1"#),
        (r#""imageRef""#, r#""until": 1, "imageRef""#),
    ] {
        store
            .record_access(ID, "app", CredentialSource::Node)
            .unwrap();
        assert_eq!(names_with_access(&store, ID), Some(1));
        let damaged = fs::read_to_string(&path)
            .unwrap()
            .replace(part, replacement);
        fs::write(&path, &damaged).unwrap();
        assert_eq!(names_with_access(&open(&root), ID), Some(0), "{damaged}");
    }
}

#[test]
fn an_intent_covers_a_new_image_under_any_name_but_not_the_one_that_was_there() {
    let root = TempDir::new().unwrap();
    let mut store = open(&root);
    let owner = Arc::new(());
    let pulled = reference("team/app:1");
    let [first, second] = [(); 2].map(|()| {
        store
            .begin_pull(pulled.clone(), Some(image("old")), Arc::downgrade(&owner))
            .unwrap()
    });
    assert_eq!(names_with_access(&store, ID), Some(0));
    assert_eq!(names_with_access(&store, "old"), None);
    assert!(store.abandoned_intents().is_empty());

    store.settle(first, &pulled, Some(&image("old"))).unwrap();
    assert_eq!(list(&store.intents_dir).unwrap().len(), 1);
    drop(owner);
    assert_eq!(store.abandoned_intents(), [(second, pulled.clone())]);
    store.settle(second, &pulled, Some(&image(ID))).unwrap();
    assert_eq!(list(&store.intents_dir).unwrap().len(), 0);
    assert_eq!(names_with_access(&open(&root), ID), Some(0));
    assert_eq!(names_with_access(&open(&root), "old"), None);
}

#[test]
fn an_intent_outlives_a_crash_also_if_it_is_damaged_or_its_tag_moves() {
    for is_damaged in [false, true] {
        let root = TempDir::new().unwrap();
        let mut store = open(&root);
        store
            .begin_pull(reference(NAME), None, Weak::new())
            .unwrap();
        if is_damaged {
            fs::write(store.intents_dir.join(file_name(NAME)), "").unwrap();
        }
        let mut store = open(&root);
        assert_eq!(names_with_access(&store, ID), Some(0));

        store
            .begin_pull(reference(NAME), Some(image(ID)), Weak::new())
            .unwrap();
        assert_eq!(store.read_record(ID), Some(CredentialMapping::new()));
    }
}

#[test]
fn pruning_spares_present_images_and_those_pulled_during_the_listing() {
    let root = TempDir::new().unwrap();
    let mut store = open(&root);
    let ids = ["present", "gone", "pulled again"];
    for id in ids {
        store
            .record_access(id, "app", CredentialSource::Node)
            .unwrap();
    }
    store.begin_pruning();
    store
        .record_access("pulled again", "app", CredentialSource::Node)
        .unwrap();
    store.prune(&[image("present")]).unwrap();
    assert_eq!(
        ids.map(|id| names_with_access(&store, id)),
        [Some(1), None, Some(1)]
    );
}

#[test]
fn both_directories_exist_before_the_first_pull() {
    let root = TempDir::new().unwrap();
    open(&root);
    for name in ["image_manager/pulling", "image_manager/pulled"] {
        let metadata = root.path().join(name).metadata().unwrap();
        assert_eq!(metadata.permissions().mode() & 0o777, 0o700, "{name}");
    }
}
