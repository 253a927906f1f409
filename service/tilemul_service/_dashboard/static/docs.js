// Starts Swagger UI for `/docs`. Left alone, it would round integers past 2^53, in queries and in replies.

import { parseExactly } from "./json.js";

const FOLDED_QUERY = "query.query"; // the one field that stands for a product's whole query

function indented(text) {
  try {
    return JSON.stringify(parseExactly(text), null, 2);
  } catch {
    return text;
  }
}

const exactReply = (Original, { React, getComponent }) => (props) => {
  if (!/json/.test(props.contentType) || typeof props.content !== "string") return React.createElement(Original, props);
  const options = { language: "json", downloadable: true, fileName: "reply.json", canCopy: true };
  const code = React.createElement(getComponent("HighlightCode", true), options, indented(props.content));
  return React.createElement("div", {}, React.createElement("h5", {}, "Response body"), code);
};

// The server takes each value of a query as its JSON, and a string as it is.
const exactQuery = (execute) => (request) => {
  const text = request.parameters[FOLDED_QUERY];
  if (typeof text !== "string" || !text.trim()) return execute(request);
  const spelt = ([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value)];
  const query = Object.fromEntries(Object.entries(parseExactly(text)).map(spelt));
  return execute({ ...request, parameters: { ...request.parameters, [FOLDED_QUERY]: query } });
};

SwaggerUIBundle({
  url: "docs/openapi.json",
  dom_id: "#swagger-ui",
  deepLinking: true,
  validatorUrl: null,
  plugins: [
    () => ({
      wrapComponents: { responseBody: exactReply },
      statePlugins: { spec: { wrapActions: { executeRequest: exactQuery } } },
    }),
  ],
});
