//! Which objects a watch covers.

/// A namespace, a field selector and a label selector.
#[derive(Clone, Default)]
pub struct Selector {
    /// None for all namespaces, or for a kind that has none.
    pub(super) namespace: Option<String>,
    pub(super) field_selector: Option<String>,
    pub(super) label_selector: Option<String>,
    /// None for the version of the watched type.
    pub(super) version: Option<&'static str>,
}

impl Selector {
    pub fn by_fields(selector: &str) -> Self {
        Self {
            field_selector: Some(selector.to_owned()),
            ..Self::default()
        }
    }

    pub fn by_labels(selector: &str) -> Self {
        Self {
            label_selector: Some(selector.to_owned()),
            ..Self::default()
        }
    }

    pub fn in_namespace(mut self, namespace: &str) -> Self {
        self.namespace = Some(namespace.to_owned());
        self
    }

    /// See [`crate::Api::in_version`].
    pub fn in_version(mut self, version: &'static str) -> Self {
        self.version = Some(version);
        self
    }

    pub fn by_name(namespace: Option<&str>, name: &str) -> Self {
        Self {
            namespace: namespace.map(str::to_owned),
            ..Self::by_fields(&format!("metadata.name={name}"))
        }
    }
}
