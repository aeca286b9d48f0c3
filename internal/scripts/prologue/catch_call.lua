-- catch_call(f, line) returns a replacement for f, which is pcall, redis.pcall or coroutine.resume. The replacement raises a
-- node's cluster error and the proxy's own refusal again, so that the call fails instead of continuing with a part of the data.
-- A pipelined call may carry this code, so it is as short as possible.

-- Returns the text of e if it is such an error. Servers report a cluster error only by its text.
local function get_fatal(e)
  e = type(e) == 'table' and rawget(e, 'err') or e
  if type(e) == 'string' then
    for cause in ($CLUSTER_ERRORS):gmatch'[^|]+' do
      if e == last_refusal or e:find('^ERR .*' .. cause) then return e end
    end
  end
end

-- The server reads the location from the raised table, and cannot replace it.
local function rethrow(line, ok, ...)
  local e = (not ok or type(ok) == 'table') and get_fatal(ok or ...)
  if e then error(setmetatable({err = e}, {__index = e == last_refusal and {} or {source = source, line = line}, __newindex = {}})) end
  return ok, ...
end

local function catch_call(f, line) return function(...) return rethrow(line, f(...)) end end
