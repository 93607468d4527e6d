"""Keeping other web sites away from an app that has no login."""

from flask import Flask, Response, abort, request

HOST = "127.0.0.1"

_HEADERS = {
    # Colours are set in style attributes, and OpenSeadragon adds a style sheet of its own.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def guard(app: Flask) -> None:
    app.before_request(_refuse_strangers)
    app.after_request(_add_headers)


def _refuse_strangers() -> None:
    # Under another name, a web site that points itself at 127.0.0.1 could read every page.
    if request.host.partition(":")[0] not in (HOST, "localhost"):
        abort(Response(f"Open this as {HOST} or localhost.", 403, mimetype="text/plain"))
    own = f"http://{request.host}"
    is_own = request.headers.get("Sec-Fetch-Site", "none") in ("same-origin", "none")
    if not is_own or request.headers.get("Origin", own) != own:
        message = "Requests from other sites are refused. Type the address in yourself."
        abort(Response(message, 403, mimetype="text/plain"))


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    if request.endpoint != "static":
        # No tissue stays in the browser's cache, where a withdrawal could not reach it.
        response.headers["Cache-Control"] = "no-store"
    return response
