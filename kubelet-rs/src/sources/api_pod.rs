//! A pod from the API server, which may be newer than this build and send fields that our types would drop unseen.

use std::borrow::Cow;

use component::document::field_path;
use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer};

use super::annotate_unknown_fields;

pub(super) struct ApiPod(pub(super) Pod);

impl<'de> Deserialize<'de> for ApiPod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut unknown = Vec::new();
        let mut pod =
            serde_ignored::deserialize(deserializer, |path| unknown.push(field_path(&path)))?;
        annotate_unknown_fields(&mut pod, &unknown);
        Ok(Self(pod))
    }
}

impl Resource for ApiPod {
    type DynamicType = ();
    type Scope = <Pod as Resource>::Scope;

    fn kind(_: &()) -> Cow<'_, str> {
        Pod::kind(&())
    }

    fn group(_: &()) -> Cow<'_, str> {
        Pod::group(&())
    }

    fn version(_: &()) -> Cow<'_, str> {
        Pod::version(&())
    }

    fn plural(_: &()) -> Cow<'_, str> {
        Pod::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        &self.0.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.0.metadata
    }
}
