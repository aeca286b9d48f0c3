-- The library of a proxy without a key mapping has no wrapper functions. It only records the first key of each call.
local twin
local function plain(callback)
  return function(keys, arguments)
    home = keys[1]
    return callback(keys, arguments)
  end
end
