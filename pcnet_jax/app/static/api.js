/** The client of the server's JSON API, and the types of its responses. */

/** @typedef {"new" | "suggested" | "draft" | "confirmed" | "unreadable"} State */
/** @typedef {{ id: number, name: string, colour: string }} Class A rename does not change the id. */
/** @typedef {{ id: number, name: string, suggested: boolean, area: number, polygons: number[][] }} Instance */
/**
 * @typedef {object} Snapshot
 * @property {number} index
 * @property {string} version Identifies exactly these instances, so that an edit applies to what the user saw.
 * @property {State} state
 * @property {number} width
 * @property {number} height
 * @property {Instance[]} instances From back to front.
 * @property {number | null} selected
 * @property {Row} row
 */
/**
 * @typedef {object} Row One image's summary in the overview.
 * @property {number} index
 * @property {number} revision
 * @property {State} state
 * @property {Record<string, number>} counts The instance count by class name.
 * @property {string} file_version Changes with the image's file.
 * @property {number} [uncertainty]
 * @property {string} [error]
 */
/** @typedef {{ formats?: string[], pixel_size?: string }} ExportSettings */
/**
 * @typedef {object} ExportStatus
 * @property {string} directory
 * @property {"idle" | "running" | "finished" | "cancelled" | "failed"} state
 * @property {number} done
 * @property {number} total
 * @property {number} failure_count
 * @property {string[]} failures
 * @property {string[]} notices
 * @property {string} command
 */
/**
 * @typedef {object} Status
 * @property {number} revision
 * @property {Row[]} rows
 * @property {Class[]} classes
 * @property {string} activity The description of the running background task.
 * @property {boolean} learning Whether an adaptation is running.
 * @property {number} fresh The number of unlabelled images whose suggestion is up to date.
 * @property {string} failure
 * @property {number[]} agreements The IoU of each recent confirmation with its suggestion.
 * @property {number | null} pending_confirmations The number of confirmations until the next adaptation.
 * @property {ExportStatus} export
 */

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status The HTTP status code, or 0 if the server has stopped.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Sends a POST request if `body` is defined, and otherwise a GET request. Throws ApiError if the request fails.
 * @param {string} path Relative to `api/`.
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function callApi(path, body) {
  const options = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => null);
  if (!response || response.status === 403) {
    throw new ApiError("pcnet label has stopped. Start it again, and open its new link.", 0);
  }
  if (!response.ok) throw new ApiError(await response.text(), response.status);
  return response.json();
}
