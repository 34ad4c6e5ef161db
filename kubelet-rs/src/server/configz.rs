//! `/configz`: the configuration in effect.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::state::Node;

pub(super) async fn serve(State(node): State<Arc<Node>>) -> Json<Value> {
    Json(json!({"kubeletconfig": node.config.document}))
}
