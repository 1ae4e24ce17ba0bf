// Runs Perfetto's trace processor, as built for a web worker, under Node.
// Usage: node engine.js FOLDER_WITH_ENGINE_BUNDLE < requests > replies
// Both streams are Perfetto's RPC protocol, passed on unread.
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const folder = process.argv[2];

// The bundle fetches its WebAssembly with a synchronous request.
class FileRequest {
  open(_method, file) {
    this.file = path.join(folder, path.basename(file));
  }
  send() {
    this.response = fs.readFileSync(this.file);
  }
}

const worker = vm.createContext({
  WorkerGlobalScope: class {},
  XMLHttpRequest: FileRequest,
  location: { href: "file:///" },
  console: new console.Console(process.stderr),
  Uint8Array,
  TextDecoder,
  URL,
  crypto,
  performance,
  setTimeout,
  clearTimeout,
});
vm.runInContext("globalThis.self = globalThis", worker);
vm.runInContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
process.stdin.on("data", (data) => port.onmessage({ data }));
