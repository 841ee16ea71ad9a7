// Searches a running cluster from Node.js, with a client that gRPC generates from the protos.
//
//   npm install
//   node search.js 127.0.0.1:50051 "why do multipart uploads fail?" '{"area": "storage"}'
//
// For several coordinators, give a DNS name that has them all, or ipv4:ADDRESS:PORT,ADDRESS:PORT.

import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [target, query, filterJson] = process.argv.slice(2);
const protos = fileURLToPath(new URL("../../protos", import.meta.url));
const definition = protoLoader.loadSync("latefleet/v1/retrieval.proto", {
  includeDirs: [protos],
  defaults: true,
});
const { Retrieval } = grpc.loadPackageDefinition(definition).latefleet.v1;

// Every method of Retrieval only reads, so it is safe to retry.
const retryPolicy = {
  maxAttempts: 4,
  initialBackoff: "0.05s",
  maxBackoff: "0.2s",
  backoffMultiplier: 2,
  retryableStatusCodes: ["UNAVAILABLE", "CANCELLED"],
};
const client = new Retrieval(target, grpc.credentials.createInsecure(), {
  "grpc.max_receive_message_length": -1,
  "grpc.keepalive_time_ms": 1000,
  "grpc.keepalive_timeout_ms": 2000,
  "grpc.service_config": JSON.stringify({
    loadBalancingConfig: [{ round_robin: {} }],
    methodConfig: [{ name: [{ service: "latefleet.v1.Retrieval" }], retryPolicy }],
    retryThrottling: { maxTokens: 600, tokenRatio: 0.5 }, // so that retries cannot multiply a flood
  }),
});

const request = { query, k: 3, filterJson, trace: false };
client.search(request, { deadline: Date.now() + 30_000 }, (error, response) => {
  client.close();
  if (error) {
    console.error(error.message);
    process.exitCode = 1;
    return;
  }
  for (const { id, score, text, passage, metadataJson } of response.hits) {
    const metadata = JSON.parse(metadataJson || "{}");
    console.log(JSON.stringify({ id, score, text: passage?.text ?? text, metadata }));
  }
});
