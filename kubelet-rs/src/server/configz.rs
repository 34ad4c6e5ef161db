//! `/configz`: the configuration in effect.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use component::features::Release;
use serde_json::{Value, json};

use super::state::ServerState;

pub(super) async fn serve(State(state): State<Arc<ServerState>>) -> Json<Value> {
    let mut config = state.config.configz.clone();
    if state.config.features.release >= Release::V1_36 {
        config["apiVersion"] = "kubelet.config.k8s.io/v1beta1".into();
        config["kind"] = "KubeletConfiguration".into();
    }
    Json(json!({"kubeletconfig": config}))
}
