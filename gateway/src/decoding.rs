//! The gRPC service that decode workers join.

use brood_proto::wire::decoding_server::Decoding;
use brood_proto::wire::{DecodeOrder, DecodeReport, decode_report};
use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use crate::handle::Gateway;
use crate::handshake::{check_protocol, disconnect_reason, first_message};
use crate::router::WorkerId;

pub(crate) struct DecodingService(pub Gateway);

async fn forward(gateway: Gateway, id: WorkerId, mut reports: Streaming<DecodeReport>) {
    loop {
        match reports.message().await {
            Ok(Some(report)) => gateway.on_report(id, report.kind),
            ended => return gateway.remove_worker(id, &disconnect_reason(ended.err())),
        }
        // Clients take their tokens between two reports, however many of those have piled up.
        tokio::task::yield_now().await;
    }
}

#[tonic::async_trait]
impl Decoding for DecodingService {
    type JoinStream = BoxStream<'static, Result<DecodeOrder, Status>>;

    async fn join(&self, request: Request<Streaming<DecodeReport>>) -> Result<Response<Self::JoinStream>, Status> {
        let mut reports = request.into_inner();
        let Some(decode_report::Kind::Offer(offer)) = first_message(&mut reports).await?.kind else {
            return Err(Status::invalid_argument("a session must open with Offer"));
        };
        let admitted = check_protocol(&offer.hello.clone().unwrap_or_default()).and_then(|()| self.0.admit(offer));
        let refused = admitted.inspect_err(|error| tracing::warn!("refused a worker: {error}"));
        let (id, mut orders, ended) = refused.map_err(Status::failed_precondition)?;
        tokio::spawn(ended.run_until_cancelled_owned(forward(self.0.clone(), id, reports)));
        let orders = stream::poll_fn(move |context| orders.poll_recv(context));
        Ok(Response::new(orders.map(|kind| Ok(DecodeOrder { kind: Some(kind) })).boxed()))
    }
}
