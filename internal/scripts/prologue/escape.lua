-- escape(value, line) returns a replacement for a value that can run commands or catch their errors. The replacement sends commands
-- through run, the substitute for redis.pcall. twins caches the replacements, and source is the server's chunk
-- name for the code.
local escape

-- An error must report the caller's line. A tail call has no caller frame, so the fallback is line, on which the
-- value escaped. chunk_name is set for code from loadstring.
local function checked_call(line, chunk_name)
  return function(...)
    local reply = run(...)
    if type(reply) == 'table' and reply.err then
      local _, caller = pcall(error, '', 3)
      local script_line = string.match(caller, '^user_%l+:(%d+): $')
      local place = {
        source = not script_line and chunk_name or source,
        line = script_line or chunk_name and string.match(caller, ':(%d+): $') or line,
      }
      error(setmetatable(reply, {__index = place, __newindex = function() end}))
    end
    return reply
  end
end

-- LauncherStopCount in debugging.go counts the debugger's stops in the chunk that this compiles.
local function checked_loadstring(line)
  return function(code, name)
    local compiled, problem = loadstring(code, name)
    if not compiled then return compiled, problem end
    local globals, shadowed, values, api = escape(_G, line), {}, {}, {}
    for field, value in pairs(globals.redis) do api[field] = value end
    local before_tail_call = string.sub(code, 1, string.find(code, 'return%s+[%w_.]*call%s*%(') or 0)
    api.call = checked_call(select(2, string.gsub(before_tail_call, '\n', '')) + 1, name or code)
    setmetatable(api, getmetatable(globals.redis))
    for global, value in pairs(globals) do
      if value ~= _G[global] then shadowed[#shadowed + 1], values[#values + 1] = global, value == globals.redis and api or value end
    end
    local header = 'local ' .. table.concat(shadowed, ',') .. '=... return function(...) '
    return loadstring(header .. code .. '\nend', name or code)(unpack(values))
  end
end

local function checked_load(line)
  return function(read, name)
    local pieces = {}
    for piece in read do
      if piece == '' then break end
      pieces[#pieces + 1] = piece
    end
    return escape(loadstring, line)(table.concat(pieces), name or '=(load)')
  end
end

function escape(value, line)
  if twins[value] then return twins[value] end
  if value == redis.call then
    twins[value] = checked_call(line)
  elseif value == redis.pcall or value == pcall or value == xpcall or value == coroutine.resume then
    twins[value] = catch(value, line, run)
  elseif value and value == rawget(_G, 'getfenv') then
    twins[value] = function(level)
      level = level or 1
      return (escape(value(type(level) == 'number' and level > 0 and level + 1 or level), line))
    end
  elseif value == loadstring then
    twins[value] = checked_loadstring(line)
  elseif value == load then
    twins[value] = checked_load(line)
  elseif value == redis or value == _G or value == coroutine or value and value == rawget(_G, 'server') then
    local twin = {}
    twins[value] = twin
    for name, field in pairs(value) do twin[name] = escape(field, line) end
    setmetatable(twin, {
      __index = (getmetatable(value) or {}).__index,
      __newindex = function() error('Attempt to modify a readonly table', 2) end,
    })
  end
  return twins[value] or value
end
