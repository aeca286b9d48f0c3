-- Maps the keys of any command, using the key layouts from keylayout.go. A call is a table of arguments, with
-- their count in n. Indexes are zero-based in a layout and one-based in a call.

-- Servers read an option as a C string, in any case.
local function option(argument)
  return type(argument) == 'string' and string.lower(string.match(argument, '^%Z*'))
end

local function find_shape(list, name)
  local at = string.find(name, '^%l[%w_|.-]*$') and string.find(list, string.upper(string.sub(name, 1, 1)) .. string.sub(name, 2) .. ' ', 1, true)
  if not at then return end
  local kind, numbers = string.match(list, '^=(.)(%S*)', (string.find(list, '=', at, true)))
  local shape = {kind = kind}
  for number in string.gmatch(numbers, '[^,;]+') do shape[#shape + 1] = tonumber(number) end
  return shape
end

-- Returns the command's name and key layout, or nothing if the server is certain to reject the call, so that the
-- client gets the server's own error.
local parsed = {}
local function identify(call)
  if type(call[1]) ~= 'string' then return end
  local name = string.lower(call[1])
  local shape = parsed[name] or find_shape(shapes, name)
  parsed[name] = shape
  if shape and shape.kind == '+' then
    if type(call[2]) ~= 'string' then return end
    name = name .. '|' .. string.lower(call[2])
    shape = parsed[name] or find_shape(shapes, name)
    parsed[name] = shape
  end
  if shape and shape.kind ~= '!' then return name, shape end
  local exists, problem = pcall(redis.acl_check_cmd, unpack(call, 1, call.n))
  if not exists and string.find(type(problem) == 'table' and problem.err or problem, 'Invalid command', 1, true) then return end
  local remedy
  if not shape then
    shape, remedy = (function() $UNLISTED_COMMAND end)()
    if shape then return name, shape end
  end
  refuse("ERR a script cannot run '" .. string.gsub(string.sub(name, 1, 100), '%c', ' ') ..
    "' under key rules or a namespace, since Slotwise cannot tell which keys it uses" .. (remedy or ''))
end

local function key_positions(call, shape, sort_prefix)
  local found, kind, n, i = {}, shape.kind, call.n, 2
  if kind == 'r' or kind == 'h' then
    for run = 1, #shape, 4 do
      local first, last, step, count_at = unpack(shape, run, run + 3)
      if count_at > 0 then
        last = first + (tonumber(call[count_at + 1] or 0) or 0) * step - 1
      elseif last < 0 then
        last = n + last
      end
      for at = first + 1, math.min(last + 1, n), step do found[at] = true end
    end
  elseif kind == 'x' then
    while i < n and option(call[i]) ~= 'streams' do i = i + (option(call[i]) == 'group' and 3 or 1) end
    for at = i + 1, i + (n - i) / 2 do found[at] = true end
  elseif kind == 's' or kind == 'g' then
    found[2], i = n > 1 or nil, (shape[1] or 2) + 1
    while i < n do
      local word = option(call[i])
      if word == 'store' or word == 'storedist' then
        i = i + 1
        found[i] = true
      elseif kind == 's' and word == 'limit' then
        i = i + 2
      elseif kind == 's' and (word == 'by' or word == 'get') then
        i = i + 1
        if type(call[i]) == 'string' and option(call[i]) ~= '#' then call[i] = sort_prefix(call[i]) .. call[i] end
      end
      i = i + 1
    end
  end
  return found
end

-- Replaces the keys in call with stored names, and returns a table from those to the client names.
local function place(call, shape, sort_prefix)
  local clients = {}
  for at in pairs(key_positions(call, shape, sort_prefix)) do
    local key = call[at]
    call[at] = names[key]
    if type(call[at]) == 'string' then
      clients[call[at]] = type(key) == 'number' and string.format('%d', key) or key
    end
  end
  return clients
end

local function send(call) return redis.pcall(unpack(call, 1, call.n)) end

local function failed(reply) return type(reply) == 'table' and reply.err end
