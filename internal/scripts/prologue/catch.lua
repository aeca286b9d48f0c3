-- catch(value, line, run) is catch_call for any value, such as xpcall or a table with a function that catches errors. run is
-- the substitute for redis.pcall, if any.
local function catch(value, line, run)
  if value == redis.pcall then return catch_call(run or value, line) end
  if value == pcall or value == coroutine.resume then return catch_call(value, line) end
  if type(value) == 'table' then
    -- A script may enumerate coroutine, which it could not do with an empty proxy.
    local fields = {}
    for name, field in pairs(value == coroutine and value or {}) do fields[name] = catch(field, line) end
    return setmetatable(fields, {__index = function(_, name) return catch(value[name], line) end})
  end
  if value ~= xpcall then return value end
  -- The script's handler could replace the error, or write.
  return function(...)
    local callback, handler = ...
    if select('#', ...) < 2 then return xpcall(...) end
    return rethrow(line, xpcall(callback, function(problem) return get_fatal(problem) and problem or handler(problem) end))
  end
end
